"""Times whole training steps in Lockstep and in PyTorch, in turn, on the same cores."""

import argparse
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy
from lockstep_cli import LOCKSTEP, ROOT, lockstep, read_metrics, run_job, write_job

# Name: (config.json, sequences a step, sequence length).
SHAPES: dict[str, tuple[dict[str, Any], int, int]] = {
    "gpt2-124m": (
        {"model_type": "gpt2", "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
        4,
        256,
    ),
    "small-llama": (
        {
            "model_type": "llama",
            "vocab_size": 4096,
            "num_hidden_layers": 4,
            "hidden_size": 256,
            "intermediate_size": 688,
            "num_attention_heads": 4,
        },
        8,
        256,
    ),
}


@dataclass
class Run:
    steps: list[dict[str, Any]]
    peak_bytes: int

    def seconds(self) -> list[float]:
        """The first step is a warm-up."""
        return [step["step_seconds"] for step in self.steps[1:]]

    def median(self) -> float:
        return statistics.median(self.seconds() or [math.inf])


def measure(command: list[str | Path], limit_seconds: float) -> tuple[str, int]:
    """Returns the output, and the peak resident memory of the largest process."""
    timed: list[str | Path] = ["timeout", str(limit_seconds), *command]
    with subprocess.Popen(timed, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout is not None
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 124):
        raise RuntimeError(f"This failed; run it to see why: {command}")
    return output, usage.ru_maxrss * 1024


def prepare(shape: str, steps: int, threads: int, scratch: Path) -> dict[str, Any]:
    """A job whose weights and batches both sides can read."""
    config, batch_size, length = SHAPES[shape]
    (scratch / "config").mkdir()
    (scratch / "config/config.json").write_text(json.dumps(config))
    tokens = numpy.random.default_rng(1).zipf(1.2, steps * batch_size * length + 1) % 4096
    tokens.astype(numpy.uint16).tofile(scratch / "tokens.bin")
    job = {
        "model": {"path": scratch / "config", "init": "random"},
        "data": {"train": scratch / "tokens.bin", "sequence_length": length, "shuffle": False},
        "training": {"steps": 1, "global_batch_size": 1, "precision": "fp32"},
        "optimizer": {"adamw": {"learning_rate": 0}},
        "schedule": {"kind": "constant"},
        "resources": {"threads": threads},
    }
    run_job(job, scratch / "start")
    return job | {
        "model": {"path": scratch / "start/model"},
        "training": {"steps": steps, "global_batch_size": batch_size},
        "optimizer": {"adamw": {"learning_rate": 1e-4}},
    }


def spread(seconds: list[float]) -> str:
    median = statistics.median(seconds)
    return f"{median:.3f} s ({min(seconds):.3f}-{max(seconds):.3f}, n={len(seconds)})"


def run_both(job: dict[str, Any], limit_seconds: float, output: Path) -> tuple[Run, Run]:
    job_file = write_job(job, output)
    _, peak = measure([LOCKSTEP, "run", job_file], limit_seconds)
    ours = Run(read_metrics(output), peak)
    shutil.rmtree(output)
    peer = ROOT / "bench/pytorch_peer.py"
    lines, peak = measure([sys.executable, peer, job_file], limit_seconds)
    theirs = Run([json.loads(line) for line in lines.splitlines()], peak)

    tokens = ours.steps[0]["tokens"]
    planned = json.loads(lockstep("plan", job_file, "--json"))["bytes_per_worker"]
    print(f"{output.name}, {tokens} tokens a step; Lockstep plans {planned / 2**30:.2f} GiB")
    for side, run in [("Lockstep", ours), ("PyTorch", theirs)]:
        if run.seconds():
            speed = f"{tokens / run.median():7.1f} tokens/s   step {spread(run.seconds())}"
            print(f"  {side:9}{speed}   peak {run.peak_bytes / 2**30:.2f} GiB")
        else:
            print(f"  {side:9}finished {len(run.steps)} steps in {limit_seconds:.0f} s")
    if theirs.seconds():
        pairs = zip(ours.steps, theirs.steps, strict=False)
        gap = max(abs(a["loss"] - b["loss"]) for a, b in pairs)
        ratio = theirs.median() / ours.median()
        print(f"  Lockstep is {ratio:.2f}x as fast; losses differ by at most {gap:.1g}")
    sys.stdout.flush()
    return ours, theirs


def time_to_first_step(output: Path) -> float:
    """From starting `lockstep run` on the demo's job, with an empty token cache."""
    command: list[str | Path] = [LOCKSTEP, "run", ROOT / "config/examples/tiny.yaml", "--json"]
    command += ["--set", f"output_dir={output}", "--set", "training.steps=2"]
    environment = os.environ | {"LOCKSTEP_CACHE_DIR": str(output / "cache")}
    start = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment
    ) as process:
        assert process.stdout is not None
        return [
            time.perf_counter() - start for line in process.stdout if "step" in json.loads(line)
        ][0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="gpt2-124m")
    parser.add_argument(
        "--precision", choices=["bf16", "fp32"], nargs="+", default=["bf16", "fp32"]
    )
    parser.add_argument("--steps", type=int, default=6, help="of which the first is not timed")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--limit-seconds", type=float, default=180, help="for each side's run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        starts = [time_to_first_step(scratch / f"first-{i}") for i in range(5)]
        print(f"A small two-worker job's first step ends after {spread(starts)}")
        print(f"{arguments.shape} on {arguments.threads} threads", flush=True)
        job = prepare(arguments.shape, arguments.steps, arguments.threads, scratch)
        runs = {}
        for precision in arguments.precision:
            job["training"]["precision"] = precision
            runs[precision] = run_both(job, arguments.limit_seconds, scratch / precision)
    # Without BF16 instructions PyTorch's BF16 is far slower than its FP32, and no fair peer.
    if "bf16" in runs:
        best = min(runs, key=lambda precision: runs[precision][1].median())
        ratio = runs[best][1].median() / runs["bf16"][0].median()
        print(f"Lockstep in bf16 is {ratio:.2f}x as fast as PyTorch at its best, in {best}")


if __name__ == "__main__":
    main()

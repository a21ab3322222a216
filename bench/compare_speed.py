"""Times whole training steps in Lockstep and in PyTorch, in turn, on the same cores."""

import argparse
import functools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy
from capped_run import Caps, run_capped
from lockstep_cli import LOCKSTEP, ROOT, lockstep, read_metrics, run_job, write_job

Job = dict[str, Any]


@dataclass(frozen=True)
class Shape:
    model: dict[str, Any]
    sequences: int
    length: int
    timed_steps: int


SHAPES = {
    "small-llama": Shape({"path": ROOT / "bench/small-llama", "init": "random"}, 8, 256, 20),
    "small-moe": Shape({"path": ROOT / "bench/small-moe", "init": "random"}, 8, 256, 6),
    "small-qwen3.5": Shape({"path": ROOT / "bench/small-qwen3.5", "init": "random"}, 4, 512, 6),
    "gpt2-124m": Shape({"preset": "gpt2-124m"}, 4, 256, 4),
    "smollm2-135m": Shape({"preset": "smollm2-135m"}, 1, 2048, 3),
    "smollm2-135m-lora": Shape({"preset": "smollm2-135m", "lora": {}}, 4, 512, 3),
}
MODES = ["stock", "eager", "compiled", "ddp"]  # The first is eager too, with no tuning.
WARM_UP_STEPS = 4  # PyTorch's heap grows for that long; Lockstep needs one.


@dataclass
class Side:
    """A trainer in one mode and precision, over all of its rounds."""

    mode: str  # "lockstep", or one of PyTorch's.
    precision: str
    seconds: list[float] = field(default_factory=list)
    # Its time over Lockstep's, in the runs just before and after each of its own.
    ratios: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    problem: str = ""

    def name(self) -> str:
        trainer = "Lockstep" if self.mode == "lockstep" else f"PyTorch {self.mode}"
        return f"{trainer} {self.precision}"

    def median(self) -> float:
        return statistics.median(self.seconds)


def spread(seconds: list[float]) -> str:
    median = statistics.median(seconds)
    return f"{median:.3f} s ({min(seconds):.3f}-{max(seconds):.3f}, n={len(seconds)})"


def measure_ceilings(threads: int) -> dict[str, float]:
    """Without BF16 instructions, there is no such key."""
    output = subprocess.check_output([LOCKSTEP.with_name("cpu-ceilings"), str(threads)])
    return {name: rate for name, rate in json.loads(output).items() if rate}


def prepare(shape: Shape, steps: int, threads: int, scratch: Path) -> Job:
    """A job whose weights and batches both sides can read."""
    count = steps * shape.sequences * shape.length + 1
    tokens = numpy.random.default_rng(1).zipf(1.2, count) % 4096
    tokens.astype(numpy.uint16).tofile(scratch / "tokens.bin")
    data = {"train": scratch / "tokens.bin", "shuffle": False}
    job = {
        "model": shape.model,
        "data": data | {"sequence_length": 8},
        "training": {"steps": 1, "global_batch_size": 1, "precision": "fp32"},
        "optimizer": {"adamw": {"learning_rate": 0}},
        "schedule": {"kind": "constant"},
        "resources": {"device": "cpu", "threads": threads},
    }
    run_job(job, scratch / "start")
    adapter = {"adapter": scratch / "start/adapter"} if "lora" in shape.model else {}
    return job | {
        "model": {"path": scratch / "start/model"} | adapter,
        "data": data | {"sequence_length": shape.length},
        "training": {"steps": steps, "global_batch_size": shape.sequences},
        "optimizer": {"adamw": {"learning_rate": 1e-4}},
    }


def run_once(side: Side, job: Job, caps: Caps, output: Path) -> list[float]:
    """Returns the seconds of this run's timed steps."""
    training = job["training"] | {"precision": side.precision}
    if side.mode == "lockstep":
        warm_up = 1
        training["steps"] -= WARM_UP_STEPS - warm_up
        job_file = write_job(job | {"training": training}, output)
        result = run_capped([LOCKSTEP, "run", job_file], caps)
        steps = read_metrics(output) if (output / "metrics.jsonl").exists() else []
        shutil.rmtree(output, ignore_errors=True)
    else:
        warm_up = WARM_UP_STEPS
        job_file = write_job(job | {"training": training}, output)
        peer: list[str | Path] = [sys.executable, ROOT / "bench/pytorch_peer.py"]
        result = run_capped([*peer, job_file, side.mode], caps)
        steps = [json.loads(line) for line in result.output.splitlines() if line.startswith("{")]
    seconds = [step["step_seconds"] for step in steps[warm_up:]]
    side.seconds += seconds
    side.losses = [step["loss"] for step in steps]
    side.peak_bytes = max(side.peak_bytes, result.peak_bytes)
    side.problem = result.problem
    return seconds


def run_between(ours: Side, others: list[Side], run: Callable[[Side], list[float]]) -> None:
    """A shared machine's speed drifts, so each of the others runs between two runs of ours."""
    before = run(ours)
    for other in others:
        theirs, after = run(other), run(ours)
        if theirs and before + after:
            other.ratios.append(statistics.median(theirs) / statistics.median(before + after))
        before = after


def print_sides(sides: list[Side], plan: dict[str, Any], ceilings: dict[str, float]) -> None:
    for side in sides:
        figures = ""
        if side.seconds:
            ceiling = ceilings.get(side.precision, ceilings["fp32"])
            figures = (
                f"{plan['tokens_per_step'] / side.median():8.1f} tokens/s  "
                f"{plan['flops_per_step'] / side.median() / ceiling:4.0%} of the ceiling  "
                f"{side.peak_bytes / 2**30:5.2f} GiB  {spread(side.seconds)}"
            )
        print(f"  {side.name():23}{figures}  {side.problem}".rstrip())


def print_ratios(ours: Side, others: list[Side]) -> None:
    for other in (side for side in others if side.ratios):
        gap = max(abs(a - b) for a, b in zip(ours.losses, other.losses, strict=False))
        print(
            f"  {ours.name()} is {statistics.median(other.ratios):.2f}x {other.name()} "
            f"({min(other.ratios):.2f}-{max(other.ratios):.2f}), in "
            f"{ours.peak_bytes / other.peak_bytes:.0%} of its memory; losses within {gap:.0e}"
        )


def compare_shape(name: str, arguments: argparse.Namespace, ceilings: dict[str, float]) -> None:
    shape = SHAPES[name]
    shareable = shape.sequences > 1 and arguments.threads > 1
    modes = [mode for mode in arguments.mode if mode != "ddp" or shareable]
    # Without BF16 instructions PyTorch's BF16 is far slower than its FP32, and no fair peer.
    native = "bf16" in ceilings
    bf16, fp32 = Side("lockstep", "bf16"), Side("lockstep", "fp32")
    bf16_baselines = [*(Side(mode, "bf16") for mode in modes if native), fp32]
    fp32_baselines = [Side(mode, "fp32") for mode in (["eager"] if native else modes)]
    caps = Caps(arguments.limit_seconds, int(arguments.limit_gib * 2**30))
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "output"
        steps = WARM_UP_STEPS + (arguments.steps or shape.timed_steps)
        job = prepare(shape, steps, arguments.threads, Path(folder))
        plan = json.loads(lockstep("plan", write_job(job, output), "--json"))
        run = functools.partial(run_once, job=job, caps=caps, output=output)
        for _ in range(arguments.rounds):
            run_between(bf16, bf16_baselines, run)
            run_between(fp32, fp32_baselines, run)
    print(f"{name}, {shape.sequences} x {shape.length} tokens a step")
    print_sides([bf16, *bf16_baselines, *fp32_baselines], plan, ceilings)
    print_ratios(bf16, bf16_baselines)
    print_ratios(fp32, fp32_baselines)
    sys.stdout.flush()


def compare_learning(text: Path, threads: int, scratch: Path) -> None:
    """The demo's model learns the same text in each precision."""
    losses = {}
    for precision in ["bf16", "fp32"]:
        job = {
            "model": {"preset": "tiny"},
            "data": {
                "train": text.resolve(),
                "tokenizer": "bytes",
                "sequence_length": 128,
                "validation_fraction": 0.05,
            },
            "training": {"steps": 500, "global_batch_size": 16, "precision": precision},
            "optimizer": {"adamw": {"learning_rate": 2e-3}},
            "schedule": {"kind": "cosine", "warmup_steps": 50},
            "resources": {"device": "cpu", "threads": threads},
            "evaluation": {"every_steps": 500},
        }
        losses[precision] = run_job(job, scratch / precision)[-1]["validation_loss"]
    print(
        f"Validation loss after 500 steps on {text.name}: {losses['bf16']:.4f} in bf16, "
        f"{losses['fp32']:.4f} in fp32 ({losses['bf16'] / losses['fp32'] - 1:+.2%})"
    )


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
    parser.add_argument("--shape", choices=SHAPES, nargs="*", default=list(SHAPES))
    parser.add_argument("--mode", choices=MODES, nargs="*", default=MODES, help="PyTorch's")
    parser.add_argument("--steps", type=int, help="to time in each run")
    parser.add_argument("--rounds", type=int, default=1, help="more even out a noisy machine")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--limit-seconds", type=float, default=900, help="for each run")
    parser.add_argument("--limit-gib", type=float, default=16, help="for each run")
    parser.add_argument("--text", type=Path, help="also compare what BF16 and FP32 learn from it")
    arguments = parser.parse_args()

    ceilings = measure_ceilings(arguments.threads)
    bf16 = f"{ceilings['bf16'] / 1e9:.0f} GFLOP/s" if "bf16" in ceilings else "none, so FP32's"
    print(
        f"Ceilings on {arguments.threads} threads: FP32 {ceilings['fp32'] / 1e9:.0f} GFLOP/s; "
        f"BF16 {bf16}; memory {ceilings['bytes_per_second'] / 1e9:.0f} GB/s",
        flush=True,
    )
    for name in arguments.shape:
        compare_shape(name, arguments, ceilings)
    with tempfile.TemporaryDirectory() as folder:
        if arguments.text:
            compare_learning(arguments.text, arguments.threads, Path(folder))
        starts = [time_to_first_step(Path(folder) / f"first-{i}") for i in range(5)]
        print(f"A small two-worker job's first step ends after {spread(starts)}")


if __name__ == "__main__":
    main()

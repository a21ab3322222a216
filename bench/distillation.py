"""Distils a model into its own first layers, in Lockstep and in TRL, in turn, on the same cores."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy
from capped_run import family_of, peak_bytes_of
from huggingface_hub import snapshot_download
from lockstep_cli import LOCKSTEP, ROOT, read_metrics, write_job
from safetensors import safe_open
from safetensors.torch import save_file
from tokenizers import Tokenizer


def write_student(teacher: Path, layers: int, folder: Path) -> None:
    folder.mkdir()
    config = json.loads((teacher / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
    with safe_open(teacher / "model.safetensors", "pt") as stored:
        names = stored.keys()
        kept = [n for n in names if ".layers." not in n or int(n.split(".")[2]) < layers]
        save_file({name: stored.get_tensor(name) for name in kept}, folder / "model.safetensors")


def cpu_seconds_of(pid: int) -> float:
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return 0


def measure(name: str, command: list[str | Path], output: Path) -> None:
    """Reads both clocks as each step's line appears, so the first step is not timed."""
    lines, peak = output / "metrics.jsonl", 0
    wall: list[float] = []
    cpu: list[float] = []
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        while process.poll() is None:
            family = family_of(process.pid)
            peak = max(peak, sum(map(peak_bytes_of, family)))
            if lines.exists() and lines.read_text().count("\n") > len(wall):
                wall.append(time.monotonic())
                cpu.append(sum(map(cpu_seconds_of, family)))
            time.sleep(0.03)
        if process.returncode != 0:
            log.seek(0)
            sys.exit(f"{name} failed: {log.read()[-2000:]}")
    seconds = [statistics.median(b - a for a, b in pairwise(clock)) for clock in (wall, cpu)]
    losses = " ".join(f"{line['loss']:.4f}" for line in read_metrics(output))
    print(
        f"{name:18} {seconds[0]:6.2f} s a step, {seconds[1]:6.2f} s of CPU time, "
        f"{peak / 2**30:.2f} GiB at most; losses {losses}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--layers", type=int, default=6, help="of the student")
    parser.add_argument("--sequences", type=int, default=2)
    parser.add_argument("--length", type=int, default=256)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    options = parser.parse_args()
    teacher = Path(snapshot_download(options.teacher, allow_patterns=["*.json", "*.safetensors"]))
    text = "".join(page.read_text() for page in sorted(ROOT.glob("docs/*.md")))
    ids = Tokenizer.from_file(str(teacher / "tokenizer.json")).encode(text).ids
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_student(teacher, options.layers, folder / "student")
        tokens = options.steps * options.sequences * options.length + 1
        numpy.save(folder / "tokens.npy", numpy.resize(numpy.array(ids, numpy.int32), tokens))
        job = {
            "model": {"path": folder / "student"},
            "data": {"train": folder / "tokens.npy", "sequence_length": options.length}
            | {"shuffle": False},
            "training": {"objective": "distill", "distill": {"teacher": {"path": teacher}}}
            | {"steps": options.steps, "global_batch_size": options.sequences}
            | {"precision": options.precision},
            "optimizer": {"adamw": {"learning_rate": 1e-4, "weight_decay": 0}},
            "schedule": {"kind": "constant"},
            "resources": {"device": "cpu", "threads": options.threads},
        }
        peer: list[str | Path] = [sys.executable, ROOT / "bench/trl_distillation.py"]
        commands: dict[str, list[str | Path]] = {
            "Lockstep": [LOCKSTEP, "run"],
            "TRL GKDTrainer": peer,
            "TRL chunked": [*peer, "--chunked"],
        }
        for name, command in commands.items():
            measure(name, [*command, write_job(job, folder / name)], folder / name)


if __name__ == "__main__":
    main()

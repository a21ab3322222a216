"""Two workers on a link that is slowed until, with overlap off, it takes 40% of their step."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from lockstep_cli import ROOT, lockstep, write_job
from overlap_trace import show_overlap
from shaped_link import ShapedLink
from small_llama import PYTORCH_WARM_UP_STEPS, WARM_UP_STEPS, Job, Timings, changed, prepare

SHARE = 0.4
SHARDINGS = ["none", "optimizer", "gradients"]
DDP_BUCKET_MIB = [1, 4, 25]
EXPOSED = "exposed_communication_seconds"


def plan(job: Job, scratch: Path, *options: str) -> Any:
    return json.loads(lockstep("plan", write_job(job, scratch / "plan"), "--json", *options))


def calibrate(job: Job, link: ShapedLink, scratch: Path) -> float:
    """The link's rate, in bytes a second, at which communication takes its share."""
    serial = changed(job, tuning={"overlap": False})
    sent = plan(serial, scratch)["wire_bytes_per_step"]
    before = link.bytes_carried()
    run = Timings().train(serial, scratch)
    carried = (link.bytes_carried() - before) / job["training"]["steps"] / 2
    print(f"A worker sends {carried / 1e6:.2f} MB a step; the plan says {sent / 1e6:.2f} MB")

    # Rounding, summing and waiting for the slower worker count as communication too, so the rate
    # is corrected from runs on the slowed link.
    computing = run.median() - run.median(EXPOSED)
    wire_seconds = computing * SHARE / (1 - SHARE)
    for _ in range(3):
        link.slow_to(2 * sent / wire_seconds)
        run = Timings().train(serial, scratch).train(serial, scratch).quickest()
        computing = min(computing, run.median() - run.median(EXPOSED))
        wire_seconds *= computing * SHARE / (1 - SHARE) / run.median(EXPOSED)
    return float(2 * sent / wire_seconds)


def compare_overlap(job: Job, link: ShapedLink, rate: float, rounds: int, scratch: Path) -> Timings:
    """Returns the unsharded job's timings with overlap."""
    unslowed = Timings()
    runs: dict[tuple[str, bool], Timings] = defaultdict(Timings)
    for _ in range(rounds):
        link.restore()
        unslowed.train(job, scratch)
        link.slow_to(rate)
        for sharding in SHARDINGS:
            for overlap in (False, True):
                tuning = {"sharding": sharding, "overlap": overlap}
                runs[sharding, overlap].train(changed(job, tuning=tuning), scratch)

    # The model is told nothing that was measured on the slowed link.
    passes = sum(unslowed.quickest().median(f"{part}_seconds") for part in ("forward", "backward"))
    tflops = plan(job, scratch)["flops_per_step"] / 2 / passes / 1e12
    speeds = ["--tflops", f"{tflops:.4g}", "--link-gbps", f"{8 * rate / 2 / 1e9:.4g}"]
    print(f"Unslowed, a step takes {unslowed}. The model is `plan {' '.join(speeds)}`")
    print(f"\n{'sharding':11}{'overlap':9}{'all steps':26}{'quickest run':14}{'exposed':16}model")
    for sharding in SHARDINGS:
        planned = plan(changed(job, tuning={"sharding": sharding}), scratch, *speeds)
        for overlap, name in [(False, "without_overlap"), (True, "with_overlap")]:
            run, model = runs[sharding, overlap].quickest(), planned[name]["step_seconds"]
            exposed = (
                f"{1e3 * run.median(EXPOSED):.0f} ms, {run.median(EXPOSED) / run.median():.0%}"
            )
            print(
                f"{sharding:11}{'on' if overlap else 'off':9}{runs[sharding, overlap]!s:26}"
                f"{f'{1e3 * run.median():.0f} ms':14}{exposed:16}"
                f"{1e3 * model:.0f} ms, {model / run.median() - 1:+.0%}"
            )
        off, on = runs[sharding, False], runs[sharding, True]
        print(f"{'':11}Overlap is {on.speed_beside(off)}")
        off, on = off.quickest(), on.quickest()
        print(
            f"{'':11}The step falls by "
            f"{1e3 * (off.median() - on.median()):.0f} ms, and exposed communication by "
            f"{1e3 * (off.median(EXPOSED) - on.median(EXPOSED)):.0f} ms",
            flush=True,
        )
    return runs["none", True]


def run_ddp(job: Job, bucket_mib: int, scratch: Path, *options: str) -> Timings:
    # Without BF16 instructions, PyTorch's BF16 matmuls are many times slower than its FP32 ones.
    precision = "bf16" if "bf16" in Path("/proc/cpuinfo").read_text() else "fp32"
    steps = job["training"]["steps"] - WARM_UP_STEPS + PYTORCH_WARM_UP_STEPS
    training = {"precision": precision, "steps": steps}
    both_ranks = changed(job, resources={"threads": 2}, training=training)
    peer = [sys.executable, ROOT / "bench/pytorch_peer.py", write_job(both_ranks, scratch / "ddp")]
    options = ("--bf16-gradients", f"--bucket-mib={bucket_mib}", *options)
    command = ["timeout", "600", *map(str, peer), "ddp", *options]
    lines = subprocess.check_output(command).splitlines()
    run = Timings([json.loads(line) for line in lines if line[:1] == b"{"][PYTORCH_WARM_UP_STEPS:])
    print(f"DDP {' '.join(options):44}{run}", flush=True)
    return run


def compare_ddp(job: Job, ours: Timings, scratch: Path) -> None:
    print()
    eager = {mib: run_ddp(job, mib, scratch) for mib in DDP_BUCKET_MIB}
    best_mib = min(eager, key=lambda mib: eager[mib].median())
    best = min(eager[best_mib], run_ddp(job, best_mib, scratch, "--compile"), key=Timings.median)
    same_steps = ours.runs[0][PYTORCH_WARM_UP_STEPS - WARM_UP_STEPS :]
    gap = max(abs(a["loss"] - b["loss"]) for a, b in zip(same_steps, best.steps, strict=False))
    ratio = best.median() / ours.median()
    print(f"Lockstep is {ratio:.2f}x as fast as the best; losses differ by at most {gap:.1g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=4, help="that are timed in each run")
    parser.add_argument("--rounds", type=int, default=5, help="of runs, which take turns")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--no-ddp", action="store_true")
    parser.add_argument("--trace", type=Path, default=ROOT / "build/overlap-trace.json")
    arguments = parser.parse_args()
    link = ShapedLink()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        job = prepare(scratch, arguments.steps, arguments.layers)
        rate = calibrate(job, link, scratch)
        print(f"The link is slowed to {8 * rate / 1e6:.0f} Mbit/s, for both directions together")
        ours = compare_overlap(job, link, rate, arguments.rounds, scratch)
        show_overlap(job, arguments.trace)
        if not arguments.no_ddp:
            compare_ddp(job, ours, scratch)


if __name__ == "__main__":
    main()

"""Times recovery from a death and from a hang, and a checkpoint's stall, at default settings."""

import argparse
import os
import signal
import statistics
import time

from cluster import Cluster, eventually


def seconds_to_recover(cluster: Cluster, job: str, rank: int, number: int) -> float:
    """From the signal to the end of the first step of the next attempt."""
    before = cluster.await_job(job, lambda now: now["state"] == "RUNNING")
    cluster.await_job(job, lambda now: now["checkpoint_step"] > before["checkpoint_step"])
    metrics = cluster.shared / "out/metrics.jsonl"
    # A restart puts a new file there, which holds the steps up to its checkpoint.
    with metrics.open() as old:
        started = time.monotonic()
        assert cluster.signal(before["workers"][rank]["pid"], number)
        eventually(
            lambda: not os.path.samestat(metrics.stat(), os.fstat(old.fileno())), pause=0.002
        )
    restored = metrics.stat().st_size
    eventually(lambda: metrics.stat().st_size > restored, pause=0.002)
    return time.monotonic() - started


def time_recovery(cluster: Cluster) -> None:
    cluster.start_coordinator()
    for name in "ab":
        cluster.start_agent(name)
    job = cluster.submit("training.steps=1000000", "checkpoint.every_steps=200")
    cluster.await_job(job, lambda now: now["step"] > 0)
    # By turns, so that both see the same load on the machine.
    step_times: dict[bool, list[float]] = {True: [], False: []}
    for present in [True, False] * 4:
        if not present:
            cluster.kill_coordinator()
        steps = len(cluster.metrics())
        time.sleep(2)
        step_times[present] += [line["step_seconds"] for line in cluster.metrics()[steps:]]
        if not present:
            cluster.start_coordinator()
            eventually(lambda: len(cluster.ask("nodes")["nodes"]) == 2)
    up, down = (1e3 * statistics.median(step_times[present]) for present in (True, False))
    print(f"The median step takes {up:.2f} ms with the coordinator, and {down:.2f} ms without")
    for what, number, rounds in [("death", signal.SIGKILL, 10), ("hang", signal.SIGSTOP, 4)]:
        times = [seconds_to_recover(cluster, job, i % 2, number) for i in range(rounds)]
        print(
            f"Training again after a worker's {what}: median {statistics.median(times):.2f} s, "
            f"longest {max(times):.2f} s, of {rounds}"
        )


def time_stall(cluster: Cluster, settings: list[str]) -> None:
    job = [
        "model={path: null, preset: gpt2-124m}",
        "data.sequence_length=1024",
        "training={steps: 9, global_batch_size: 1}",
        "resources={workers: 1, threads: null}",
        "checkpoint={every_steps: 3, keep: 1}",
        *settings,
    ]
    run = cluster.spawn("run", "run", *cluster.job_arguments(*job))
    if run.wait() != 0:
        raise SystemExit(cluster.log("run"))
    for line in cluster.metrics()[1:]:
        print(
            f"step {line['step']}: {line['step_seconds']:.3f} s, of which "
            f"{line['checkpoint_seconds']:.3f} s waiting for a checkpoint"
        )
    lines = cluster.metrics()[1:]
    step = min(line["step_seconds"] - line["checkpoint_seconds"] for line in lines)
    stall = max(line["checkpoint_seconds"] for line in lines)
    print(f"The longest stall is {stall:.3f} s, or {stall / step:.0%} of the quickest step.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["recovery", "stall"])
    parser.add_argument("--set", action="append", default=[], help="a key of the stall's job")
    arguments = parser.parse_args()
    cluster = Cluster()
    cluster.faults.environment = {}
    try:
        if arguments.what == "recovery":
            time_recovery(cluster)
        else:
            time_stall(cluster, arguments.set)
    finally:
        cluster.close()


if __name__ == "__main__":
    main()

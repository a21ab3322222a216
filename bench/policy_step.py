"""Times a policy job's steps from the Python client's call to its answer, beside their computation.

Usage: scripts/python.sh test bench/policy_step.py [--model ORG/NAME] [--seconds 1]
"""

import argparse
import importlib
import random
import statistics
import subprocess
import sys
import time
from typing import Any

from cluster import ROOT, Cluster

PROMPT_TOKENS = COMPLETION_TOKENS = 32


def computation_of(metrics: Any) -> float:
    return float(metrics.forward_seconds + metrics.backward_seconds + metrics.optimizer_seconds)


def connect(cluster: Cluster) -> Any:
    site = str(cluster.folder / "site")
    install = ["install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([sys.executable, "-m", "pip", *install, "-t", site, ROOT / "python"], check=True)
    sys.path.insert(0, site)
    return importlib.import_module("lockstep").Client(cluster.address)


def take_step(client: Any, job: str, step: int, count: int) -> tuple[float, Any]:
    rollouts = [
        {
            "prompt_ids": random.choices(range(256), k=PROMPT_TOKENS),
            "completion_ids": random.choices(range(256), k=COMPLETION_TOKENS),
            "logprobs": [-10 * random.random() for _ in range(COMPLETION_TOKENS)],
            "advantage": random.gauss(0, 1),
        }
        for _ in range(count)
    ]
    started = time.monotonic()
    metrics = client.step(job, step, rollouts)
    return time.monotonic() - started, metrics


def measure(cluster: Cluster, arguments: argparse.Namespace) -> None:
    job = {
        "model": {"hub": arguments.model, "lora": {"rank": 8}},
        "training": {"objective": "policy", "steps": 1000, "precision": "fp32"},
        "checkpoint": {"every_steps": 0},
        "output_dir": str(cluster.shared / "out"),
    }
    cluster.start_coordinator()
    cluster.start_agent("a")
    client = connect(cluster)
    job_id = client.submit(job).id
    # The first steps find how many rollouts take the time that was asked for.
    count = 1
    for step in (1, 2, 3):
        _, metrics = take_step(client, job_id, step, count)
        count = max(1, round(count * arguments.seconds / computation_of(metrics)))
    steps = [take_step(client, job_id, 4 + i, count) for i in range(arguments.steps)]
    call = statistics.median(seconds for seconds, _ in steps)
    computation = statistics.median(computation_of(metrics) for _, metrics in steps)
    publishing = statistics.median(metrics.publish_seconds for _, metrics in steps)
    excess = statistics.median(seconds / computation_of(metrics) - 1 for seconds, metrics in steps)
    print(
        f"Medians of {len(steps)} steps of {count} rollouts: {call:.3f} s from call to answer, "
        f"{computation:.3f} s of computation, {publishing:.3f} s publishing the adapter. "
        f"A call takes {excess:.1%} longer than its computation."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=1, help="of a step's computation")
    parser.add_argument("--steps", type=int, default=15)
    arguments = parser.parse_args()
    random.seed(1)
    cluster = Cluster()
    cluster.faults.environment = {}
    try:
        measure(cluster, arguments)
    finally:
        cluster.close()


if __name__ == "__main__":
    main()

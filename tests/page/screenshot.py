"""Takes the README's picture of the page, from real jobs, and prints the same diagnosis as text.

Usage: scripts/python.sh test -B tests/page/screenshot.py
"""

import contextlib
import re

from browser import open_browser
from cluster import ROOT, Cluster, eventually
from faults import slowed

PICTURE = ROOT / "server/monitor/page/screenshot.png"


def submit(cluster: Cluster, name: str, *settings: str) -> str:
    return cluster.submit(f"name={name}", *settings, output=name)


def photograph(cluster: Cluster) -> None:
    cluster.job_file = ROOT / "config/examples/tiny.yaml"
    cluster.flags += ["--metrics-listen=127.0.0.1:0"]
    cluster.start_coordinator()
    for name in ("node-1", "node-2"):
        cluster.start_agent(name)
    cluster.run("wait", submit(cluster, "smoke-test", "training.steps=60")).check_returncode()
    settings = ["training.steps=600", "training.global_batch_size=96", "evaluation.every_steps=50"]
    job = submit(cluster, "manual", *settings)
    submit(cluster, "manual-seed-2", "training.seed=2")
    running = cluster.await_job(job, lambda now: now["step"] >= 260)
    with slowed(running["workers"][1]["pid"]):
        cluster.await_job(job, lambda now: now["step"] >= 360)
        browser = open_browser(height=1000)
        try:
            browser.get(re.findall(r"metrics on (\S+)", cluster.log("coordinator"))[0])
            eventually(lambda: browser.find_elements("css selector", ".finding"))
            browser.save_screenshot(PICTURE)
        finally:
            browser.quit()
        print(cluster.run("diagnose", job).stdout)


if __name__ == "__main__":
    with contextlib.closing(Cluster()) as real:
        photograph(real)

"""A sweep of four jobs, one of them killed, in a real MLflow server that starts late.

It is judged by MLflow's own client, by `lockstep compare`, and on the page.
Usage: scripts/check-deploy.sh mlflow [SCREENSHOT.png]
"""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

from cluster import ROOT, Cluster, eventually
from mlflow import MlflowClient

sys.path.append(str(ROOT / "tests/page"))
from browser import open_browser

AXES = ["--vary=optimizer.adamw.learning_rate=1e-3,5e-3", "--vary=training.global_batch_size=8,16"]


def start_mlflow(stack: contextlib.ExitStack, cluster: Cluster, port: int) -> None:
    store = f"--backend-store-uri=sqlite:///{cluster.folder}/mlflow.db"
    server = subprocess.Popen(
        [sys.executable, "-m", "mlflow", "server", store, f"--port={port}", "--workers=1"],
        cwd=cluster.folder,
        stderr=stack.enter_context((cluster.folder / "mlflow.log").open("w")),
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    )
    stack.callback(os.killpg, server.pid, signal.SIGKILL)


def check_page(cluster: Cluster, jobs: list[str]) -> None:
    browser = open_browser()
    try:
        address = re.findall(r"metrics on (\S+)", cluster.log("coordinator"))[0]
        browser.get(f"{address}#{','.join(jobs)}")
        eventually(lambda: len(browser.find_elements("css selector", "#loss .curve")) == 4)
        table = browser.find_element("id", "comparison").text
        assert table.count(" at 300") == 4, table
        for path in sys.argv[1:]:
            browser.save_screenshot(path)
    finally:
        browser.quit()


def check(stack: contextlib.ExitStack) -> None:
    cluster = stack.enter_context(contextlib.closing(Cluster()))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    cluster.environment["MLFLOW_TRACKING_URI"] = url = f"http://127.0.0.1:{port}"
    cluster.job_file = ROOT / "config/examples/tiny.yaml"
    cluster.flags += ["--metrics-listen=127.0.0.1:0"]
    cluster.start_coordinator()
    cluster.start_agent("node-1", 2)
    settings = ["training.steps=300", "evaluation.every_steps=25", "checkpoint.every_steps=100"]
    jobs = cluster.run("sweep", *cluster.job_arguments(*settings), *AXES).stdout.split()
    cluster.run("wait", jobs[0]).check_returncode()
    start_mlflow(stack, cluster, port)
    victim = cluster.await_job(jobs[3], lambda now: now["step"] > 130)
    assert cluster.signal(victim["workers"][1]["pid"], signal.SIGKILL)
    cluster.run("wait", jobs[3]).check_returncode()
    assert cluster.ask("status", jobs[3])["restarts"] == 1

    client = MlflowClient(url)
    experiment = eventually(lambda: client.get_experiment_by_name("lockstep"), pause=1)
    ids = [experiment.experiment_id]
    eventually(lambda: len(client.search_runs(ids, "status = 'FINISHED'")) == 4, pause=1)
    runs = {run.data.tags["lockstep.job_id"]: run for run in client.search_runs(ids)}
    for compared in cluster.ask("compare", *jobs)["runs"]:
        run, lines = runs[compared["id"]], cluster.metrics(compared["output_dir"])
        for key in ["loss", "learning_rate", "validation_loss"]:
            sent = client.get_metric_history(run.info.run_id, key)
            want = [(line["step"], line[key]) for line in lines if key in line]
            assert sorted((one.step, one.value) for one in sent) == want, key
        assert compared["step"] == len(lines) == 300
        assert compared["settings"].items() <= run.data.params.items()
        assert Path(run.data.tags["lockstep.model_dir"], "model.safetensors").exists()
    check_page(cluster, jobs)
    print(cluster.run("compare", *jobs).stdout)
    print("Passed: MLflow, compare and the page each have all four runs, and each step once.")


if __name__ == "__main__":
    with contextlib.ExitStack() as cleanups:
        check(cleanups)

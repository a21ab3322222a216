"""`lockstep run` as srun's tasks. `scripts/check-deploy.sh slurm` has a real Slurm start them."""

import json
import os
import shlex
import signal
import subprocess
import sys

from cluster import eventually
from cluster_case import SKIPPED, ClusterCase, main
from named_hosts import named_hosts, on_host
from network import enter_namespaces

NODES = ["node1", "node2"]


class Step(ClusterCase):
    def setUp(self) -> None:
        super().setUp()
        self.enterContext(named_hosts(self.cluster, NODES))
        self.cluster.job_file.write_text(
            self.cluster.job_file.read_text().replace("workers: 2,", "")
        )
        self.private = self.cluster.shared / ".lockstep-slurm-7.0.0"

    def start_task(self, task: int, *settings: str, **variables: int) -> subprocess.Popen[bytes]:
        numbers = {"JOB_ID": 7, "STEP_ID": 0, "STEP_NUM_NODES": 2, "STEP_NUM_TASKS": 2}
        numbers |= {"PROCID": task} | variables
        environment = {f"SLURM_{name}": str(value) for name, value in numbers.items()}
        return self.cluster.spawn(
            NODES[task],
            "run",
            *self.cluster.job_arguments(*settings),
            prefix=on_host(self.cluster, NODES[task]),
            environment=environment | {"SLURMD_NODENAME": NODES[task]},
        )

    def start_held(self) -> list[subprocess.Popen[bytes]]:
        self.hold_at(25)
        tasks = [self.start_task(task) for task in (1, 0)][::-1]
        eventually(self.faults.fired)
        return tasks

    def test_only_its_user_reaches_it_and_it_resumes_after_signals(self) -> None:
        cluster = self.cluster
        tasks = self.start_held()
        self.assertEqual(self.private.stat().st_mode & 0o777, 0o700)
        words = shlex.split(cluster.log("node1").split("export ")[1].splitlines()[0])
        variables = dict(word.split("=", 1) for word in words)
        reach = ["--coordinator", variables["LOCKSTEP_COORDINATOR"]]
        trust = [*reach, "--ca-file", variables["LOCKSTEP_CA_FILE"]]
        listed = cluster.run(
            "jobs", "--json", *trust, "--token-file", variables["LOCKSTEP_TOKEN_FILE"]
        )
        (job,) = json.loads(listed.stdout)["jobs"]
        self.assertEqual(sorted(worker["node"] for worker in job["workers"]), NODES)
        for stranger in (reach, trust):
            self.assertNotEqual(cluster.run("cancel", job["id"], *stranger).returncode, 0)
        self.assertNotEqual(cluster.run("agent", *trust).returncode, 0)

        for task in tasks:
            task.send_signal(signal.SIGTERM)
        self.release_to_stop()
        self.assertEqual([task.wait(60) for task in tasks], [1, 0])
        self.assertIn(f"step-{len(cluster.metrics()):08}", cluster.checkpoints()[-1])
        self.assertLess(len(cluster.metrics()), 40)

        tasks = [self.start_task(task, RESTART_COUNT=1) for task in (0, 1)]
        self.assertEqual([task.wait(60) for task in tasks], [0, 0])
        self.assert_like_undisturbed("resources.workers=2")
        self.assertEqual(list(cluster.shared.glob(".lockstep-*")), [])

    def test_a_refused_job_releases_the_other_tasks(self) -> None:
        tasks = [self.start_task(task, "data.sequence_length=100000") for task in (0, 1)]
        self.assertEqual([task.wait(20) for task in tasks], [2, 0])
        self.assertIn("data.sequence_length", self.cluster.log("node1"))

    def test_several_tasks_on_a_node_and_several_jobs_are_refused(self) -> None:
        self.assertEqual(self.start_task(1, STEP_NUM_TASKS=16).wait(20), 2)
        self.assertIn("--ntasks-per-node=1", self.cluster.log("node2"))
        first = self.start_task(0)
        self.assertEqual(self.start_task(1, "training.steps=3").wait(20), 2)
        self.assertIn("another job", self.cluster.log("node2"))
        first.terminate()
        self.assertEqual(first.wait(20), 1)
        self.assertFalse(self.private.exists())

    def test_a_folder_that_others_can_write_is_not_trusted(self) -> None:
        self.private.mkdir()
        os.chmod(self.private, 0o777)
        self.assertEqual([self.start_task(task).wait(20) for task in (0, 1)], [1, 1])
        self.assertIn("Cannot create", self.cluster.log("node1"))
        self.assertIn("open to another user", self.cluster.log("node2"))


if __name__ == "__main__":
    if not os.path.exists("/etc/hosts") or not enter_namespaces():
        print("Skipped: this system allows no namespaces, or has no /etc/hosts.")
        sys.exit(SKIPPED)
    main()

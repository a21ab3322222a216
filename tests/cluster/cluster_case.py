"""What the tests of a real cluster share, above all how a recovery is judged."""

import json
import subprocess
import sys
import unittest

from cluster import Cluster, Json, eventually, is_asked_to_stop

SKIPPED = 77


class ClusterCase(unittest.TestCase):
    networked = False

    def setUp(self) -> None:
        self.cluster = Cluster(self.networked)
        self.faults = self.cluster.faults
        self.addCleanup(self.cluster.close)

    def tearDown(self) -> None:
        # CTest shows this only for a test that failed.
        for log in sorted(self.cluster.folder.glob("*.log")):
            print(f"--- {log.name}\n{self.cluster.log(log.stem)[-6000:]}")

    def start(self, agents: str, *flags: str, slots: int = 1) -> None:
        """A coordinator with these flags, and an agent named for each letter."""
        self.cluster.flags += flags
        self.cluster.start_coordinator()
        for name in agents:
            self.cluster.start_agent(name, slots)

    def hold_at(self, step: int) -> None:
        """Rank 0's step thread will stand still after this step, until it is released."""
        self.faults.arm("rank=0", "write", f'metrics.jsonl {{"step":{step},', "hold")

    def submit_held(self, *settings: str, step: int = 25, output: str = "out") -> Json:
        self.hold_at(step)
        job = self.cluster.submit(*settings, output=output)
        eventually(self.faults.fired)
        return self.cluster.await_job(
            job, lambda now: now["step"] == step and all(w["pid"] for w in now["workers"])
        )

    def release_to_stop(self) -> None:
        """Releases the held rank, once some rank has been asked to stop."""
        eventually(lambda: any(map(is_asked_to_stop, self.cluster.workers())))
        self.faults.release()

    def assert_exits(
        self, result: subprocess.CompletedProcess[str], code: int, *mentioning: str
    ) -> None:
        self.assertEqual(result.returncode, code, result.stderr)
        for text in mentioning:
            self.assertIn(text, result.stderr)

    def assert_nothing_left(self) -> None:
        eventually(lambda: not self.cluster.workers())
        eventually(
            lambda: all(
                node["free_cpu_slots"] == node["cpu_slots"]
                for node in self.cluster.ask("nodes")["nodes"]
                if node["state"] == "READY"
            )
        )

    def assert_like_undisturbed(
        self, *settings: str, output: str = "out", exact: bool = True
    ) -> None:
        cluster = self.cluster
        if not (cluster.shared / "undisturbed").exists():
            self.assert_exits(
                cluster.run("run", *cluster.job_arguments(*settings, output="undisturbed")), 0
            )
        got, want = cluster.metrics(output), cluster.metrics("undisturbed")
        self.assertEqual([line["step"] for line in got], [line["step"] for line in want])
        gap = max(abs(a["loss"] - b["loss"]) for a, b in zip(got, want, strict=True))
        print(f"The losses differ by at most {gap:.2g}.")
        self.assertLessEqual(gap, 0 if exact else 1e-4)
        if exact:
            self.assertTrue(cluster.weights(output) == cluster.weights("undisturbed"))

    def assert_recovers(
        self, job: str, *settings: str, restarts: int, output: str = "out", exact: bool = True
    ) -> Json:
        """The job succeeds with an undisturbed run's results, and leaves nothing behind."""
        self.assert_exits(self.cluster.run("wait", job), 0)
        self.assert_nothing_left()
        self.assert_like_undisturbed(*settings, output=output, exact=exact)
        ended = self.cluster.ask("status", job)
        self.assertEqual(ended["restarts"], restarts, ended["failures"])
        return ended

    def assert_blames(self, job: Json, rank: int, node: str, mentioning: str) -> None:
        failure = job["failures"][0]
        self.assertEqual((failure.get("rank"), failure["node"]), (rank, node), failure)
        self.assertIn(mentioning, failure["message"])
        self.assertIn(failure["message"], self.cluster.run("status", job["id"]).stdout)

    def steps_watched(self, job: str) -> list[int]:
        """Each step that was taken, over all attempts."""
        lines = self.cluster.run("watch", job, "--json").stdout.splitlines()
        return [event["step"]["step"] for event in map(json.loads, lines) if "step" in event]


def main() -> None:
    result = unittest.main(exit=False).result
    if not result.wasSuccessful() or result.testsRun == 0:
        sys.exit(1)
    for _, reason in result.skipped:
        print("Skipped:", reason)
    sys.exit(SKIPPED if result.skipped else 0)

"""Tracking, against a stand-in that is slow or loses answers. check_mlflow.py has a real one."""

import signal

from cluster import eventually
from cluster_case import ClusterCase, main
from fake_mlflow import FakeMlflow


class Tracking(ClusterCase):
    def setUp(self) -> None:
        super().setUp()
        self.mlflow = FakeMlflow()
        self.cluster.environment |= {"MLFLOW_TRACKING_URI": self.mlflow.url, "no_proxy": "*"}

    def assert_tracked_whole(self) -> None:
        eventually(lambda: [run["info"]["status"] for run in self.mlflow.runs] == ["FINISHED"])
        want = [(line["step"], line["loss"]) for line in self.cluster.metrics()]
        self.assertEqual(self.mlflow.history("loss"), want)

    def test_each_step_is_sent_once_whatever_is_killed_or_lost(self) -> None:
        cluster = self.cluster
        self.start("ab")
        self.mlflow.answers_to_lose = 2
        job = self.submit_held()
        eventually(lambda: len(self.mlflow.history("loss")) >= 24)
        cluster.kill_coordinator()
        cluster.start_coordinator()
        cluster.signal(job["workers"][0]["pid"], signal.SIGKILL)
        self.assert_exits(cluster.run("wait", job["id"]), 0)
        self.assert_tracked_whole()

    def test_a_silent_server_holds_no_job_up_and_catches_up_later(self) -> None:
        self.mlflow.awake.clear()
        run = ["run", *self.cluster.job_arguments("training.steps=70")]
        self.assert_exits(self.cluster.run(*run), 0, "MLflow lacks")
        self.assertEqual(self.mlflow.runs, [])
        self.mlflow.awake.set()
        self.assert_exits(self.cluster.run(*run), 0)
        self.assert_tracked_whole()
        self.assert_exits(self.cluster.run(*run, "--set=training.steps=80"), 0)
        self.assert_tracked_whole()
        data = self.mlflow.runs[0]["data"]
        self.assertIn({"key": "training.steps", "value": "70"}, data["params"])
        self.assertIn({"key": "lockstep.now.training.steps", "value": "80"}, data["tags"])


if __name__ == "__main__":
    main()

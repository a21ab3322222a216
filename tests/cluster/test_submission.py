"""What is settled and checked when a job is submitted, before it runs."""

import json

from cluster_case import ClusterCase, main
from moving_hub import FIRST, SECOND, MovingHub


class Submission(ClusterCase):
    def test_jobs_train_on_the_commits_of_their_submission_and_exports_name_them(self) -> None:
        cluster, hub = self.cluster, MovingHub()
        self.addCleanup(hub.close)
        cluster.environment |= hub.environment(cluster.folder / "hub")
        settings = [
            "model={hub: org/model, lora: {rank: 2}}",
            "data={train: {hub: org/words}, tokenizer: bytes}",
            "training.steps=2",
        ]
        self.start("")
        first = cluster.submit(*settings)
        later = cluster.job_arguments(*settings, output="later")
        second = cluster.ask("submit", *later, "--after", first)["id"]
        hub.head = SECOND
        cluster.start_agent("a", 2)
        self.assert_exits(cluster.run("wait", second), 0)
        self.assertEqual(hub.commits_read, {FIRST})
        exported = cluster.shared / "exported"
        self.assert_exits(cluster.run("export", cluster.shared / "out", "--to", exported), 0)
        for model in [cluster.shared / "out/model", cluster.shared / "later/model", exported]:
            job = json.loads((model / "lockstep/job.json").read_text())
            self.assertEqual(job["model"]["hub"], f"org/model@{FIRST}")
        adapter = json.loads((cluster.shared / "out/adapter/adapter_config.json").read_text())
        self.assertEqual(adapter["revision"], FIRST)

    def test_validating_refuses_a_folder_that_holds_another_job(self) -> None:
        cluster = self.cluster
        for name in ["one", "two"]:
            (cluster.shared / f"{name}.txt").write_text(f"The text of {name}. " * 40)
        job = ["data.tokenizer=bytes", f"data.train={cluster.shared}/one.txt", "training.steps=2"]
        self.assert_exits(cluster.run("run", *cluster.job_arguments(*job)), 0)
        self.start("")
        for change, code, reason in [
            ("training.steps=9", 0, "valid"),
            ("training.seed=5", 1, "its training.seed is 1"),
            ("model.lora.rank=2", 1, "different job"),
            (f"data.train={cluster.shared}/two.txt", 1, "two.txt"),
        ]:
            result = cluster.run("submit", "--validate-only", *cluster.job_arguments(*job, change))
            self.assert_exits(result, code, reason)


if __name__ == "__main__":
    main()

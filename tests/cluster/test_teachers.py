"""A teacher on a cluster: from the Hub, from an earlier job, and within the allowed paths."""

from cluster import ROOT
from cluster_case import ClusterCase, main
from moving_hub import FIRST, SECOND, MovingHub

QUICK = ["training.steps=2", "resources.workers=1"]
DISTILL = [*QUICK, "training.objective=distill"]
TEACHER = "training.distill.teacher"


class Teachers(ClusterCase):
    def test_a_waiting_job_keeps_the_teacher_that_it_named(self) -> None:
        cluster = self.cluster
        hub = MovingHub()
        self.addCleanup(hub.close)
        cluster.environment |= hub.environment(cluster.folder / "hub")
        self.start("", f"--allow-path={cluster.shared}")
        first = cluster.submit(*QUICK)
        teachers = {"from_hub": "hub=org/model", "from_job": f"path={cluster.shared}/out/model"}
        waiting = []
        for output, teacher in teachers.items():
            arguments = cluster.job_arguments(*DISTILL, f"{TEACHER}.{teacher}", output=output)
            waiting.append(cluster.ask("submit", *arguments, "--after", first)["id"])
        hub.head = SECOND
        cluster.environment |= hub.environment(cluster.folder / "the node's own cache")
        cluster.start_agent("a")
        self.assert_exits(cluster.run("wait", *waiting), 0)
        self.assertEqual(hub.commits_read, {FIRST})
        # The Hub's model is the student itself, which the first job has trained on from.
        self.assertLess(abs(cluster.metrics("from_hub")[0]["teacher_divergence"]), 1e-6)
        self.assertGreater(cluster.metrics("from_job")[0]["teacher_divergence"], 1e-4)

        outside = cluster.job_arguments(*DISTILL, f"{TEACHER}.path={ROOT}/tests/golden/qwen3")
        refusal = cluster.run("submit", *outside)
        self.assertNotEqual(refusal.returncode, 0)
        self.assertIn(f"{TEACHER}.path", refusal.stderr)
        self.assertIn("--allow-path", refusal.stderr)


if __name__ == "__main__":
    main()

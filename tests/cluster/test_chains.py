"""Jobs that follow others, through the Hub's outages."""

import shutil

from cluster import Json
from cluster_case import ClusterCase, main
from moving_hub import MovingHub

QUICK = ["training.steps=1", "resources.workers=1"]
FROM_HUB = "model={hub: org/model}"


class Chains(ClusterCase):
    def setUp(self) -> None:
        super().setUp()
        self.hub = MovingHub()
        self.addCleanup(self.hub.close)
        self.cache = self.cluster.folder / "hub"
        self.cluster.environment |= self.hub.environment(self.cache)
        self.start("")
        self.first = self.cluster.submit(*QUICK)

    def follow(self, job: str, output: str, *settings: str) -> str:
        arguments = self.cluster.job_arguments(*QUICK, *settings, output=output)
        return str(self.cluster.ask("submit", *arguments, "--after", job)["id"])

    def test_a_chain_outlasts_an_outage_of_the_hub(self) -> None:
        def has_given_up_once(job: Json) -> bool:
            return job["state"] != "QUEUED" or "waits for the Hub" in job["message"]

        cluster = self.cluster
        second = self.follow(self.first, "second", FROM_HUB)
        third = self.follow(second, "third")
        shutil.rmtree(self.cache)
        self.hub.is_down = True
        cluster.start_agent("a")
        waiting = cluster.await_job(second, has_given_up_once)
        self.assertEqual(waiting["state"], "QUEUED", waiting["message"])
        self.assertIn("org/model", waiting["message"])
        self.hub.is_down = False
        self.assert_exits(cluster.run("wait", third), 0)

    def test_jobs_that_wait_for_the_hub_hold_up_no_other(self) -> None:
        cluster = self.cluster
        # More than are tried at once.
        stalled = [self.follow(self.first, f"stalled{i}", FROM_HUB) for i in range(9)]
        shutil.rmtree(self.cache)
        cached = self.follow(self.first, "cached", "model={hub: org/other}")
        local = self.follow(self.first, "local")
        self.hub.answers.clear()
        cluster.start_agent("a")
        self.assert_exits(cluster.run("wait", self.first), 0)
        self.assertTrue(self.hub.is_holding.wait(60))
        for job in [cached, local]:
            cluster.await_job(job, lambda now: "to be read" not in now["message"])
        # None of them has yet had an answer, or given up on one.
        for job in stalled:
            self.assertIn("to be read", cluster.ask("status", job)["message"])
        self.assert_exits(cluster.run("cancel", *stalled[1:]), 0)
        self.hub.answers.set()
        self.assert_exits(cluster.run("wait", stalled[0], cached, local), 0)

    def test_a_coordinator_stops_at_once_while_a_job_waits_for_the_hub(self) -> None:
        self.follow(self.first, "second", FROM_HUB)
        shutil.rmtree(self.cache)
        self.hub.answers.clear()
        self.cluster.start_agent("a")
        self.assertTrue(self.hub.is_holding.wait(60))
        self.cluster.coordinator.terminate()
        self.assertEqual(self.cluster.coordinator.wait(timeout=20), 0)


if __name__ == "__main__":
    main()

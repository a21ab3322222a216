"""A sweep is queued whole or not at all, and is then waited for, cancelled and compared as one."""

import json
import subprocess

from cluster import Json
from cluster_case import ClusterCase, main

QUICK = ["training.steps=1", "resources.workers=1"]


def ids_of(jobs: list[Json]) -> list[str]:
    return [job["id"] for job in jobs]


class Sweeps(ClusterCase):
    def sweep(self, *flags: object) -> subprocess.CompletedProcess[str]:
        arguments = self.cluster.job_arguments("resources.workers=1")
        return self.cluster.run("sweep", *arguments, *flags, "--json")

    def queued(self, *flags: object) -> Json:
        result = self.sweep(*flags)
        self.assert_exits(result, 0)
        sweep: Json = json.loads(result.stdout)
        self.assertIn(sweep["id"], result.stderr)
        return sweep

    def states(self) -> list[str]:
        return [job["state"] for job in self.cluster.ask("jobs")["jobs"]]

    def test_a_refused_sweep_queues_nothing_even_with_a_request_id(self) -> None:
        cluster, keys = self.cluster, self.cluster.folder / "keys"
        cluster.secure("127.0.0.1")
        (cluster.folder / "policy.yaml").write_text("default: {max_priority: 1}\n")
        self.start("", "--policy", str(cluster.folder / "policy.yaml"))
        token = cluster.run("credentials", keys, "--add-user=ada").stdout.strip()
        cluster.environment["LOCKSTEP_TOKEN_FILE"] = token
        refused = self.sweep("--request-id=r", "--vary=resources.priority=0,1,2")
        self.assertEqual(self.states(), [])
        self.assert_exits(refused, 1, "priority=2: ", "policy")
        holder = cluster.submit(output="out/seed=2")
        refused = self.sweep("--request-id=r", "--vary=training.seed=1,2")
        self.assertEqual(self.states(), ["QUEUED"])
        self.assert_exits(refused, 1, "seed=2: ", f"in use by {holder}")

    def test_a_sweep_that_is_sent_again_is_the_same_sweep(self) -> None:
        self.start("")
        first = self.queued("--request-id=r", "--vary=training.seed=1,2")
        self.assertEqual([job["spec"]["training"]["seed"] for job in first["jobs"]], ["1", "2"])
        self.cluster.kill_coordinator()
        self.cluster.start_coordinator()
        longer = self.queued("--request-id=r", "--vary=training.seed=1,2,3")
        self.assertEqual(longer["id"], first["id"])
        self.assertEqual(ids_of(longer["jobs"][:2]), ids_of(first["jobs"]))
        changed = self.sweep("--request-id=r", "--vary=training.seed=1,2,9,4")
        self.assert_exits(changed, 1, "seed=9: ", "Use a new id")
        listed = self.cluster.ask("jobs", "--sweep", first["id"])["jobs"]
        self.assertEqual(ids_of(listed), ids_of(longer["jobs"]))
        self.assertEqual(len(self.states()), 3)

    def test_a_key_that_is_varied_is_not_also_set(self) -> None:
        self.start("")
        for earlier, axis in [
            ("--set=training.seed=1", "training.seed=1,2"),
            ("--set=training.seed=null", "training.seed=1,2"),
            ("--set=resources.priority=0", "resources.priority=0,1"),
            ("--set=training={seed: 7}", "training.seed=1,2"),
            ("--set=schedule.kind=wsd", "schedule={kind: linear},{kind: wsd}"),
            ("--set=schedule.kind=wsd", "schedule=null,{kind: wsd}"),
            ("--set=training.steps=3", "training.epochs=1,2"),
            ("--set=data.template_variables={a: 1}", "data.template_variables.a=2,3"),
            ("--vary=training={seed: 7},{seed: 8}", "training.seed=1,2"),
        ]:
            with self.subTest(earlier=earlier, axis=axis):
                result = self.sweep("--validate-only", earlier, f"--vary={axis}")
                named = earlier.replace("=", " ", 1).split(",")[0]
                self.assert_exits(result, 2, f"--vary {axis.split('=')[0]} would override {named}")
        for earlier, axis in [
            ("--set=training={steps: 3}", "training.seed=1,2"),
            ("--set=training.seed=3", "training={steps: 1},{steps: 2}"),
            ("--set=schedule=", "schedule.kind=linear,wsd"),
            ("--set=data.template_variables.a=1", "data.template_variables.b=2,3"),
        ]:
            with self.subTest(earlier=earlier, axis=axis):
                self.assert_exits(self.sweep("--validate-only", earlier, f"--vary={axis}"), 0)

    def test_wait_cancel_and_compare_take_several_jobs_or_a_sweep(self) -> None:
        cluster = self.cluster
        self.start("a")
        alone = cluster.submit(*QUICK, output="alone")
        sweep = self.queued("--vary=training.steps=1,1000000,2")
        short, endless, last = ids_of(sweep["jobs"])
        ended = cluster.ask("wait", short, alone, short)["jobs"]
        self.assertEqual(ids_of(ended), [short, alone])
        self.assertEqual({job["state"] for job in ended}, {"SUCCEEDED"})
        self.assertRegex(cluster.run("status", short).stdout, f"sweep +{sweep['id']}")
        cluster.await_job(endless, lambda now: now["step"] > 0)

        for command in ["cancel", "wait", "compare"]:
            for unknown in ["job-0", "sweep-0"]:
                self.assert_exits(cluster.run(command, endless, unknown), 1, f'"{unknown}"')
        self.assertEqual(self.states()[2:], ["RUNNING", "QUEUED"])
        self.assert_exits(cluster.run("cancel", sweep["id"]), 0, endless, last)
        self.assert_exits(cluster.run("wait", sweep["id"], alone), 1, endless, last, "2 of 4 jobs")
        self.assertEqual(self.states(), ["SUCCEEDED", "SUCCEEDED", "CANCELLED", "CANCELLED"])
        self.assertEqual(cluster.ask("status", last)["attempt"], 0)

        runs = cluster.ask("compare", sweep["id"], alone)["runs"]
        self.assertEqual(ids_of(runs), [short, endless, last, alone])
        steps = [run["settings"]["training.steps"] for run in runs]
        self.assertEqual(steps, ["1", "1000000", "2", "1"])

        other = cluster.submit(*QUICK, "training.steps=1000000", output="other")
        self.assert_exits(cluster.run("cancel", alone, other), 1, "already succeeded", "1 of 2")
        self.assert_exits(cluster.run("wait", other), 1)


if __name__ == "__main__":
    main()

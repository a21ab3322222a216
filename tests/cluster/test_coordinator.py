"""A coordinator that dies, stalls or is leaned on."""

import json
import signal
import time

from cluster import eventually, status_figure
from cluster_case import ClusterCase, main


class Coordinator(ClusterCase):
    def test_it_adopts_a_running_job_with_the_steps_that_it_missed(self) -> None:
        self.start("ab")
        job = self.submit_held(step=5)
        queued = self.cluster.submit(output="queued")
        watcher = self.cluster.spawn("watch", "watch", job["id"], "--json")
        eventually(lambda: '"step":5,' in self.cluster.log("watch"))
        self.cluster.kill_coordinator()
        self.hold_at(35)
        self.faults.release()
        eventually(lambda: len(self.cluster.metrics()) == 34)
        self.cluster.start_coordinator()
        adopted = self.cluster.await_job(job["id"], lambda now: now["step"] == 35)
        self.assertEqual([w["pid"] for w in adopted["workers"]], [w["pid"] for w in job["workers"]])
        self.faults.release()
        self.assert_recovers(queued, restarts=0, output="queued")
        self.assertEqual(self.assert_recovers(job["id"], restarts=0)["attempt"], 1)
        self.assertEqual(watcher.wait(), 0)
        events = [
            json.loads(line) for line in self.cluster.log("watch").splitlines() if line[0] == "{"
        ]
        self.assertEqual([e["step"]["step"] for e in events if "step" in e], list(range(1, 41)))

    def test_it_settles_jobs_that_finished_or_broke_while_it_was_down(self) -> None:
        self.start("ab")
        for broke in [False, True]:
            job = self.submit_held(output=f"broke-{broke}")
            self.cluster.kill_coordinator()
            if broke:
                self.cluster.signal(job["workers"][1]["pid"], signal.SIGKILL)
            self.faults.release()
            eventually(lambda: not self.cluster.workers())
            self.cluster.start_coordinator()
            ended = self.assert_recovers(job["id"], restarts=int(broke), output=f"broke-{broke}")
            self.assertIn(
                "Saved a checkpoint of step 40", self.cluster.run("logs", job["id"]).stdout
            )
        self.assert_blames(ended, 1, "b", "signal 9")

    def test_a_submit_that_it_dies_in_makes_exactly_one_job(self) -> None:
        self.start("")
        for count, (call, action) in enumerate([("write", "kill"), ("sync", "kill-after")] * 2, 1):
            self.faults.arm("coordinator", call, "lockstep.db-wal", action)
            job = self.cluster.job_arguments(output=f"out{count}")
            client = self.cluster.spawn(f"submit{count}", "submit", *job)
            self.assertEqual(self.cluster.coordinator.wait(), -signal.SIGKILL)
            self.cluster.start_coordinator()
            self.assertEqual(client.wait(), 0)
            jobs = self.cluster.ask("jobs")["jobs"]
            self.assertEqual(len(jobs), count)
            self.assertIn(jobs[-1]["id"], self.cluster.log(f"submit{count}"))

    def test_it_acknowledges_nothing_that_it_could_not_sync(self) -> None:
        self.start("ab")
        self.faults.arm("coordinator", "sync", "lockstep.db", "eio", always=True)
        client = self.cluster.spawn("submit", "submit", *self.cluster.job_arguments())
        self.assertEqual(self.cluster.coordinator.wait(), 1)
        self.assertIn("lockstep.db: disk I/O error", self.cluster.log("coordinator"))
        self.assertEqual((client.poll(), self.cluster.workers()), (None, []))
        self.faults.disarm()
        self.cluster.start_coordinator()
        self.assertEqual(client.wait(), 0)
        [job] = self.cluster.ask("jobs")["jobs"]
        self.assert_recovers(job["id"], restarts=0)

    def test_neither_its_own_stall_nor_a_jump_of_the_clock_costs_a_node(self) -> None:
        self.start("ab", "--lease-seconds=3")
        job = self.submit_held()["id"]
        self.cluster.coordinator.send_signal(signal.SIGSTOP)
        eventually(lambda: "No connection" in self.cluster.log("agent-b"))
        time.sleep(0.5)  # Well past the lease.
        self.cluster.coordinator.send_signal(signal.SIGCONT)
        eventually(lambda: all(self.cluster.log(f"agent-{n}").count("Joined") > 1 for n in "ab"))
        for offset in [3600, -3600, 0]:
            self.faults.set_clock(offset)
            time.sleep(0.3)  # Several of its ticks.
            self.assertEqual(self.cluster.ask("status", job)["state"], "RUNNING")
        self.faults.release()
        self.assertEqual(self.assert_recovers(job, restarts=0)["attempt"], 1)

    def test_stopped_watchers_cost_it_nothing(self) -> None:
        cluster = self.cluster
        self.start("a")
        job = self.submit_held(
            "resources.workers=1",
            "training.steps=1000000",
            "training.global_batch_size=1",
            "checkpoint.every_steps=0",
            step=1,
        )["id"]
        threads = status_figure(cluster.coordinator.pid, "Threads")
        watchers = [cluster.spawn(f"watch{i}", "watch", job) for i in range(50)]
        for i, watcher in enumerate(watchers):
            eventually(lambda i=i: "step 1/" in cluster.log(f"watch{i}"))  # type: ignore[misc]
            watcher.send_signal(signal.SIGSTOP)
        memory_kib = status_figure(cluster.coordinator.pid, "VmRSS")
        self.faults.release()
        cluster.await_job(job, lambda now: now["step"] > 1500)
        self.assertLess(status_figure(cluster.coordinator.pid, "VmRSS") - memory_kib, 32 << 10)
        self.assertLess(status_figure(cluster.coordinator.pid, "Threads") - threads, 20)
        cluster.ask("cancel", job)
        self.assert_exits(cluster.run("wait", job), 1, "Stopped after step")
        watchers[0].send_signal(signal.SIGCONT)
        self.assertEqual(watchers[0].wait(), 1)
        self.assertIn("Stopped after step", cluster.log("watch0"))

    def test_a_flood_of_output_leaves_a_bounded_log_and_database(self) -> None:
        self.start("ab")
        self.faults.arm("rank=1", "totals", "", "flood", skip=5)
        job = self.cluster.submit()
        self.assert_recovers(job, restarts=0)
        self.assertEqual(self.steps_watched(job), list(range(1, 41)))
        lines = self.cluster.run("logs", job).stdout.splitlines()
        self.assertEqual(len(lines), 2000)
        self.assertTrue(any(line.startswith("[rank 1] 29999.") for line in lines))
        size = sum(file.stat().st_size for file in (self.cluster.folder / "state").iterdir())
        self.assertLess(size, 28 << 20)  # The flood alone was 30 MB.
        self.assertLess(len(self.cluster.log("agent-b")), 200_000)

    def test_the_command_line_covers_a_jobs_life(self) -> None:
        cluster = self.cluster
        self.start("")
        submit = ["submit", *cluster.job_arguments("name=it's mine")]
        self.assertEqual(cluster.run(*submit, "--validate-only").stdout, "")
        job = cluster.ask(*submit, "--request-id=1")["id"]
        self.assertEqual(cluster.ask(*submit, "--request-id=1")["id"], job)
        self.assert_exits(cluster.run(*submit, "--set=training.seed=2", "--request-id=1"), 1, job)
        other = cluster.submit(output="other")
        self.assertEqual(cluster.ask("pause", job)["state"], "PAUSED")
        first = cluster.ask("jobs", "--page-size=1")
        second = cluster.ask("jobs", "--page-size=1", "--page-token", first["next_page_token"])
        self.assertEqual([page["jobs"][0]["id"] for page in (first, second)], [job, other])
        for only in ["--state=paused,failed", "--name=it's mine"]:
            self.assertEqual([listed["id"] for listed in cluster.ask("jobs", only)["jobs"]], [job])
        self.assert_exits(cluster.run("jobs", "--state=asleep"), 2, "queued, running")
        self.assert_exits(cluster.run("delete", job), 1, "Cancel it first")
        self.assert_exits(cluster.run("drain", "nowhere"), 1, 'no node "nowhere"')
        cluster.ask("resume", job)
        cluster.start_agent("a", 4)
        self.assert_recovers(other, restarts=0, output="other")
        self.assert_recovers(job, restarts=0)
        lines = cluster.run("logs", job).stdout.splitlines()
        self.assertEqual(
            cluster.run("logs", job, "--after-cursor=2").stdout.splitlines(), lines[2:]
        )
        cluster.ask("delete", job)
        cluster.kill_coordinator()
        cluster.start_coordinator()
        self.assert_exits(cluster.run("status", job), 1, "no job")
        self.assertTrue(cluster.weights())


if __name__ == "__main__":
    main()

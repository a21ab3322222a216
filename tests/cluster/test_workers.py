"""Workers that die, hang, lag or compute wrongly."""

import signal
import time

from cluster import eventually
from cluster_case import ClusterCase, main


class Workers(ClusterCase):
    def test_either_rank_is_killed_while_meeting_mid_step_or_in_the_last_step(self) -> None:
        self.start("ab")
        for index, (rank, call, subject, skip) in enumerate(
            [
                (0, "rename", "lockstep-output.json", 0),
                (1, "start", "", 0),
                (0, "totals", "", 24),
                (1, "totals", "", 24),
                (1, "totals", "", 39),
                (0, "rename", "model.safetensors", 0),
            ]
        ):
            with self.subTest(rank=rank, call=call, skip=skip):
                self.faults.arm(f"rank={rank}", call, subject, "kill", skip)
                job = self.cluster.submit(output=f"out{index}")
                ended = self.assert_recovers(job, restarts=1, output=f"out{index}")
                self.assert_blames(ended, rank, "ab"[rank], "signal 9")

    def test_a_stopped_worker_is_named_and_killed(self) -> None:
        self.start("ab", "--hang-seconds=3")
        job = self.submit_held()
        self.cluster.signal(job["workers"][1]["pid"], signal.SIGSTOP)
        self.faults.release()
        self.assert_blames(self.assert_recovers(job["id"], restarts=1), 1, "b", "hung")

    def test_a_rank_whose_step_thread_is_stuck_is_named_and_killed(self) -> None:
        self.start("ab", "--hang-seconds=3")
        job = self.submit_held()
        self.assert_blames(self.assert_recovers(job["id"], restarts=1), 0, "a", "no progress")

    def test_a_slow_rank_is_not_taken_for_a_hung_one(self) -> None:
        self.start("ab", "--hang-seconds=4")
        job = self.submit_held("training.steps=1000000", step=2)
        slow = job["workers"][1]["pid"]
        self.faults.release()
        for _ in range(10):
            self.assertTrue(self.cluster.signal(slow, signal.SIGSTOP))
            time.sleep(0.5)
            steps = len(self.cluster.metrics())
            self.cluster.signal(slow, signal.SIGCONT)
            eventually(lambda steps=steps: len(self.cluster.metrics()) > steps + 1)  # type: ignore[misc]
        now = self.cluster.ask("status", job["id"])
        self.assertEqual((now["attempt"], now["failures"]), (1, []))
        waits = [line["exposed_communication_seconds"] for line in self.cluster.metrics()]
        self.assertGreater(max(waits), 0.3)

    def test_a_passing_nan_or_infinity_leaves_no_trace_and_a_lasting_one_fails(self) -> None:
        self.start("ab")
        for value in ["nan", "inf"]:
            self.faults.arm("rank=1", "gradients", "", value, skip=30)
            job = self.cluster.submit(output=value)
            self.assert_recovers(job, restarts=0, output=value)
            self.assertIn("sound on try 2", self.cluster.run("watch", job).stderr)

            self.faults.arm("rank=1", "gradients", "", value, skip=45, always=True)
            job = self.cluster.submit(output=f"lasting-{value}")
            result = self.cluster.run("wait", job)
            failed_step = len(self.cluster.metrics(f"lasting-{value}")) + 1
            self.assert_exits(result, 1, f"NaN or infinite at step {failed_step}")
            ended = self.cluster.ask("status", job)
            self.assertEqual(
                (ended["attempt"], ended["checkpoint_step"]), (1, (failed_step - 1) // 10 * 10)
            )

    def test_a_replica_that_drifts_is_named_and_rolled_back(self) -> None:
        self.start("abc")
        self.faults.arm("rank=2", "gradients", "", "drift", skip=45)
        job = self.cluster.submit("resources.workers=3")
        ended = self.assert_recovers(job, "resources.workers=3", restarts=1)
        self.assert_blames(ended, 2, "c", "weights of rank 2 differ")

    def test_a_users_error_fails_once(self) -> None:
        self.start("ab")
        tokens = self.cluster.shared / "tokens.bin"
        tokens.write_bytes(bytes(1 << 20) + b"\xff\x7f")  # Past what `submit` reads.
        job = self.cluster.submit()
        self.assert_exits(self.cluster.run("wait", job), 1, "has id 32767")
        self.assertEqual(self.cluster.ask("status", job)["attempt"], 1)
        self.assert_nothing_left()

    def test_a_crash_loop_ends_within_a_budget_that_outlives_the_coordinator(self) -> None:
        self.start("ab")
        self.faults.arm("rank=0", "write", '{"step":7,', "abort", always=True)
        job = self.cluster.submit("resources.max_restarts=4")
        self.cluster.await_job(job, lambda now: now["restarts"] >= 2)
        self.cluster.kill_coordinator()
        self.cluster.start_coordinator()
        self.assert_exits(self.cluster.run("wait", job), 1, "signal 6", "4 restarts")
        self.assertEqual(len(self.faults.fired()), 5)
        self.assert_nothing_left()

    def test_run_restarts_a_killed_worker_but_not_one_that_cannot_start(self) -> None:
        self.faults.arm("rank=1", "totals", "", "kill", skip=24)
        self.assertEqual(self.cluster.spawn("run", "run", *self.cluster.job_arguments()).wait(), 0)
        self.assertIn("Restarting from the last checkpoint", self.cluster.log("run"))
        self.assert_like_undisturbed()
        self.faults.disarm()
        self.faults.arm("rank=0", "start", "", "exit", always=True)
        self.assertEqual(self.cluster.spawn("run", "run", *self.cluster.job_arguments()).wait(), 1)
        self.assertIn("exited with status 3 as it started", self.cluster.log("run"))
        self.assertEqual(len(self.faults.fired()), 1)


if __name__ == "__main__":
    main()

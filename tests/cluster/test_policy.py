"""Policy jobs, whose steps are sent to them."""

import json
import shutil
import signal
import subprocess
from pathlib import Path

from cluster import ROOT, Json, eventually
from cluster_case import ClusterCase, main
from seeded_rollouts import seeded_rollouts

JOB = """
model: {path: model}
data: {sequence_length: 24}
training: {objective: policy, steps: 4, precision: fp32}
optimizer: {adamw: {learning_rate: 1e-3}}
resources: {device: cpu, workers: 1, threads: 1}
output_dir: out
"""
ADAPTER = "model.lora={rank: 4}"


class Policy(ClusterCase):
    def setUp(self) -> None:
        super().setUp()
        self.cluster.job_file.write_text(JOB)
        self.steps = self.cluster.shared / "out/policy-steps"

    def write(self, rollouts: list[Json], name: str = "rollouts") -> Path:
        path = self.cluster.folder / f"{name}.jsonl"
        path.write_text("".join(json.dumps(rollout) + "\n" for rollout in rollouts))
        return path

    def send(
        self, job: str, step: int, rollouts: list[Json] | None = None, *flags: str
    ) -> subprocess.CompletedProcess[str]:
        path = self.write(seeded_rollouts(step, 12) if rollouts is None else rollouts)
        return self.cluster.run("step", job, path, "--step", step, *flags)

    def step(self, job: str, step: int, rollouts: list[Json] | None = None, *flags: str) -> Json:
        result = self.send(job, step, rollouts, *flags)
        self.assert_exits(result, 0)
        answer: Json = json.loads(result.stdout)
        return answer

    def start_step(self, job: str, step: int) -> subprocess.Popen[bytes]:
        path = self.write(seeded_rollouts(step, 12), f"step-{step}")
        return self.cluster.spawn(f"step-{step}", "step", job, path, "--step", step)

    def names(self, folder: str) -> list[str]:
        return sorted(path.name for path in (self.steps / folder).iterdir())

    def test_steps_follow_pytorch_on_one_worker_and_on_three_sharded(self) -> None:
        self.start("a", slots=3)
        golden = json.loads((ROOT / "tests/golden/policy.json").read_text())
        layouts = {"one": [], "three": ["resources.workers=3", "tuning.sharding=weights"]}
        for output, settings in layouts.items():
            job = self.cluster.submit(*settings, output=output)
            for step, want in enumerate(golden, start=1):
                got = self.step(job, step, seeded_rollouts(step, want["rollouts"]))
                for key, value in want.items():
                    self.assertAlmostEqual(got[key], value, delta=1e-5, msg=(output, step, key))
            self.assert_exits(self.cluster.run("wait", job), 0)
            published = Path(got["weights_dir"], "model.safetensors").read_bytes()
            self.assertTrue(published == self.cluster.weights(output))

    def test_dropout_is_the_same_however_a_step_is_cut_into_parts(self) -> None:
        self.start("a", slots=2)
        dropout = "model.lora.dropout=0.5"
        norms: list[float] = []
        for settings in ([dropout], [dropout, "resources.workers=2"], []):
            job = self.cluster.submit(
                ADAPTER, "training.steps=1", *settings, output=f"{len(norms)}"
            )
            norms.append(self.step(job, 1, seeded_rollouts(1, 150))["grad_norm"])
            self.assert_exits(self.cluster.run("wait", job), 0)
        self.assertAlmostEqual(norms[1] / norms[0], 1, delta=1e-5)
        self.assertNotAlmostEqual(norms[2] / norms[0], 1, delta=1e-3)

    def test_a_step_is_taken_once_and_in_turn(self) -> None:
        self.start("a")
        settings = [
            ADAPTER,
            "training.policy.keep_weights=2",
            "checkpoint={every_steps: 1, keep: 1}",
        ]
        job = self.cluster.submit(*settings)
        self.assert_exits(self.send(job, 2), 1, "out of turn", "is step 1")
        first = self.step(job, 1, None, "--figure", "reward=0.25")
        self.assertEqual(first["figures"], {"reward": 0.25})
        self.assertEqual(self.step(job, 1), first)
        self.assert_exits(self.send(job, 1, seeded_rollouts(9, 12)), 1, "other rollouts", "step 2")
        self.assert_exits(self.send(job, 3), 1, "out of turn", "is step 2")
        bad = seeded_rollouts(2, 12)
        bad[6]["completion_ids"][0] = 261
        self.assert_exits(self.send(job, 2, bad), 1, "rollouts.jsonl: rollout 7", "is 261")
        answers = [first, *(self.step(job, step) for step in (2, 3, 4))]
        self.assert_exits(self.cluster.run("wait", job), 0)

        self.assertEqual(self.cluster.metrics(), answers)
        self.assertEqual(self.names("weights"), ["step-00000003", "step-00000004"])
        self.assertNotIn("step-00000001.pb", self.names("rollouts"))
        for name in ("adapter_config.json", "adapter_model.safetensors"):
            published = Path(answers[-1]["weights_dir"], name).read_bytes()
            self.assertTrue(published == (self.cluster.shared / "out/adapter" / name).read_bytes())
        self.assertEqual([self.step(job, step) for step in (1, 4)], [first, answers[-1]])
        self.assert_exits(self.send(job, 5), 1, "has ended")

        longer = self.cluster.submit(*settings, "training.steps=5", "data.sequence_length=32")
        self.assertEqual(self.step(longer, 4), answers[-1])
        self.assertEqual(self.step(longer, 5)["step"], 5)

    def test_deaths_only_make_the_caller_wait_and_change_no_bit(self) -> None:
        cluster = self.cluster
        self.start("ab")
        settings = [ADAPTER, "training.steps=7", "resources.workers=2", "checkpoint.every_steps=4"]
        calm = cluster.submit(*settings, output="undisturbed")
        for step in range(1, 8):
            self.step(calm, step)

        job = cluster.submit(*settings)
        first = self.step(job, 1)
        # With the rollouts on disk, and then with the weights too.
        for step, subject in [(2, "rollouts/step-00000002.pb"), (3, "weights/step-00000003")]:
            self.faults.arm("rank=0", "rename", subject, "kill-after")
            self.step(job, step)
            self.assertTrue(self.faults.fired())
            self.faults.disarm()
        self.step(job, 4)
        self.assertTrue(
            cluster.signal(cluster.ask("status", job)["workers"][1]["pid"], signal.SIGKILL)
        )
        self.step(job, 5)

        self.faults.arm("rank=0", "rename", "answers/step-00000006.json", "hold")
        caller = self.start_step(job, 6)
        eventually(self.faults.fired)
        cluster.kill_coordinator()
        self.faults.disarm()
        cluster.start_coordinator()
        self.assertEqual(caller.wait(90), 0)

        cluster.kill_agent("a")
        caller = self.start_step(job, 7)
        cluster.start_agent("a")
        self.assertEqual(caller.wait(90), 0)
        self.assert_recovers(job, restarts=4)
        self.assertEqual(self.step(job, 1), first)

    def test_an_idle_job_frees_its_devices_until_the_next_step(self) -> None:
        self.start("a", slots=2)
        job = self.cluster.submit("resources.workers=2", "training.policy.idle_minutes=0.01")
        for step in (0, 1):
            idle = self.cluster.await_job(job, lambda now: now["state"] == "PAUSED")
            self.assertEqual((idle["idle"], idle["checkpoint_step"]), (True, step))
            self.assert_nothing_left()
            self.step(job, step + 1)

        # A pause that someone asked for holds.
        self.assert_exits(self.cluster.run("pause", job), 0)
        self.cluster.await_job(job, lambda now: now["state"] == "PAUSED")
        caller = self.start_step(job, 3)
        self.assertRaises(subprocess.TimeoutExpired, caller.wait, 1)
        self.assert_exits(self.cluster.run("cancel", job), 0)
        self.assertEqual(caller.wait(90), 1)
        self.assertIn("was cancelled", self.cluster.log("step-3"))

    def test_rollouts_that_overflow_are_skipped_and_the_job_goes_on(self) -> None:
        self.start("a")
        job = self.cluster.submit()
        before = self.step(job, 1)
        wild = {"prompt_ids": [1], "completion_ids": [2], "logprobs": [-18], "advantage": -3e38}
        skipped = self.step(job, 2, [wild])
        self.assertTrue(skipped["skipped"])
        weights = [Path(line["weights_dir"], "model.safetensors") for line in (before, skipped)]
        self.assertTrue(weights[0].read_bytes() == weights[1].read_bytes())
        self.assertEqual(self.step(job, 2, [wild]), skipped)
        self.assertIsNotNone(self.step(job, 3)["grad_norm"])

    def test_a_replay_names_rollouts_that_are_damaged_or_gone(self) -> None:
        self.start("a")
        job = self.cluster.submit()
        self.step(job, 1)
        stored = self.steps / "rollouts/step-00000001.pb"
        stored.write_bytes(stored.read_bytes()[:-40])
        self.cluster.signal(self.cluster.workers()[0], signal.SIGKILL)
        self.assert_exits(self.send(job, 2), 1, f"{stored} is damaged")
        shutil.rmtree(stored.parent)
        self.assert_exits(self.send(self.cluster.submit(), 2), 1, f"{stored} is missing")

    def test_keys_about_data_are_refused_and_preview_shows_rollouts(self) -> None:
        cluster = self.cluster
        for key, value in [
            ("data.train", "tokens.bin"),
            ("training.global_batch_size", 7),
            ("training.policy.publish", "adapter"),
            ("training.policy.keep_weights", 0),
        ]:
            self.assert_exits(cluster.run("plan", *cluster.job_arguments(f"{key}={value}")), 2, key)
        self.assertTrue(cluster.ask("plan", *cluster.job_arguments())["fits"])
        rollout = {"prompt_ids": [7, 8], "completion_ids": [9], "logprobs": [-1], "advantage": 2}
        shown = cluster.run(
            "preview", *cluster.job_arguments(), "--rollouts", self.write([rollout])
        )
        self.assert_exits(shown, 0)
        self.assertIn("7 8[[9]]", shown.stdout)


if __name__ == "__main__":
    main()

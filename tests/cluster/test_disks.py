"""What an output folder keeps and removes, whose it is, and jobs that export only an adapter."""

import shutil
import signal
import subprocess
import time
from pathlib import Path

from cluster import eventually
from cluster_case import ClusterCase, main

SHORT = ["resources.workers=1", "training.steps=2", "schedule.kind=constant"]
LORA = "model.lora.rank=2"
UNMERGED = "export.merged=false"
PRUNES = ["resources.workers=1", "checkpoint.keep=1"]


class Disks(ClusterCase):
    def setUp(self) -> None:
        super().setUp()
        self.shared = self.cluster.shared
        self.out = self.shared / "out"

    def train(self, *settings: str, output: str = "out") -> subprocess.CompletedProcess[str]:
        return self.cluster.run(
            "run", *self.cluster.job_arguments(*SHORT, *settings, output=output)
        )

    def exports(self) -> list[str]:
        return sorted(path.name for path in (self.out / "models").iterdir())

    def branch(self, step: int) -> list[str]:
        return [*PRUNES, f"branch_from={{output_dir: '{self.out}', step: {step}}}"]

    def kept_steps(self) -> list[int]:
        return [int(name[-8:]) for name in self.cluster.checkpoints()]

    def test_a_job_that_skips_the_merged_model_is_used_like_any_other(self) -> None:
        cluster, out, text = self.cluster, self.out, self.shared / "a.txt"
        text.write_text("some words " * 40)
        job = [LORA, f"data={{train: '{text}', validation: '{text}', tokenizer: bytes}}"]
        job += ["checkpoint.keep_best=1"]
        self.assert_exits(self.train(*job, output="merged"), 0)
        self.assert_exits(self.train(*job, UNMERGED), 0, f"{out}/adapter")
        self.assertEqual(list(out.glob("model")) + list(out.glob("models/*/model*")), [])
        weights = "adapter/adapter_model.safetensors"
        self.assertTrue(
            (out / weights).read_bytes() == (self.shared / "merged" / weights).read_bytes()
        )
        plan = cluster.ask("plan", *cluster.job_arguments(*job, UNMERGED))
        self.assertEqual(plan["export_bytes"], 4 * plan["trained_parameters"])

        self.assert_exits(cluster.run("export", out, "--to", self.shared / "later/model"), 0)
        self.assertTrue(cluster.weights("later") == cluster.weights("merged"))
        want = cluster.ask("eval", self.shared / "merged/model", text)["loss"]
        for model in [out, out / "adapter", out / "best"]:
            self.assertAlmostEqual(cluster.ask("eval", model, text)["loss"], want, places=5)
        self.assert_exits(cluster.run("sample", out / "adapter", "--prompt=a", "--max-tokens=2"), 0)
        self.assert_exits(cluster.run("sample", out / "model", "--prompt=a"), 1, "lockstep export")
        self.assert_exits(self.train(f"model.path={out}/model", output="x"), 2, "export.merged")
        self.assert_exits(self.train(UNMERGED, output="x"), 2, "no adapter")
        self.assertIn("export.merged", cluster.run("compare", out, self.shared / "merged").stdout)

        # It may change on resuming, and `model` is never an earlier step's.
        self.assert_exits(self.train(*job), 0)
        self.assertTrue(cluster.weights() == cluster.weights("merged"))
        self.assert_exits(self.train(*job, UNMERGED, "training.steps=3"), 0)
        self.assertFalse((out / "model").is_symlink())

    def test_a_later_job_takes_the_adapter_of_one_that_merges_none(self) -> None:
        cluster = self.cluster
        self.start("")
        first = cluster.submit(*SHORT, LORA, UNMERGED)
        wrong = cluster.job_arguments(f"model.path={self.out}/model", output="later")
        self.assert_exits(cluster.run("submit", *wrong, "--after", first), 2, "model.adapter")
        follows = cluster.job_arguments(
            *SHORT, f"model.adapter={self.out}/adapter", UNMERGED, output="later"
        )
        later = cluster.ask("submit", *follows, "--after", first)["id"]
        cluster.start_agent("a")
        self.assert_exits(cluster.run("wait", later), 0)
        self.assertEqual(cluster.ask("status", later)["model_dir"], f"{self.shared}/later/adapter")

    def test_the_adapter_outlasts_a_failure_of_the_merged_model(self) -> None:
        self.faults.arm("rank=0", "write", "/model.safetensors", "eio")
        settings = [*SHORT, LORA, "resources.max_restarts=0"]
        run = self.cluster.spawn("run", "run", *self.cluster.job_arguments(*settings))
        self.assertEqual(run.wait(), 1)
        self.assertIn(f"The adapter is in {self.out}/adapter", self.cluster.log("run"))
        first = (self.out / "adapter/adapter_model.safetensors").read_bytes()
        self.assertEqual(self.exports(), ["step-00000002-attempt-0001-adapter"])
        self.assert_exits(self.train(LORA), 0)
        self.assertEqual(self.exports(), ["step-00000002-attempt-0002"])
        self.assertTrue(
            first == (self.out / "model/adapter/adapter_model.safetensors").read_bytes()
        )

    def test_superseded_exports_go_unless_something_needs_them(self) -> None:
        def train_to(steps: int) -> Path:
            self.assert_exits(self.train(f"training.steps={steps}"), 0)
            return (self.out / "model").resolve()

        train_to(1)
        base = train_to(2)
        self.assertEqual(self.exports(), [base.name])
        self.assert_exits(self.train(LORA, f"model.path={self.out}/model", output="lora"), 0)
        added_to = train_to(3)
        (added_to / "mine.gguf").touch()
        from_earlier_release = train_to(4)
        shutil.rmtree(self.out / "lockstep-job/unused-exports")
        awaited = train_to(5)
        self.start("")
        waits = self.cluster.submit(*SHORT, f"model.path={awaited}", output="waits")
        self.assert_exits(self.cluster.run("pause", waits), 0)
        self.cluster.start_agent("a")
        last = self.cluster.submit(*SHORT, "training.steps=6")
        self.assert_exits(self.cluster.run("wait", last), 0)
        kept = [base, added_to, from_earlier_release, awaited, (self.out / "model").resolve()]
        self.assertEqual(self.exports(), [path.name for path in kept])

    def test_an_interrupted_export_leaves_nothing_behind(self) -> None:
        cluster, export = self.cluster, ["export", self.out, "--to", self.shared / "mine"]
        self.assert_exits(self.train(), 0)

        def start_export() -> subprocess.Popen[bytes]:
            self.faults.release()
            self.faults.arm("lockstep-worker", "write", "/model.safetensors", "hold")
            process = cluster.spawn("export", *export)
            eventually(self.faults.fired)
            return process

        start_export().send_signal(signal.SIGTERM)
        eventually(lambda: not cluster.workers())
        self.assertEqual(list(self.shared.glob("mine*")), [])
        killed = start_export()
        cluster.signal(cluster.workers()[0], signal.SIGKILL)
        killed.wait()
        self.assertEqual(len(list(self.shared.glob("mine.partial-*"))), 1)
        self.assert_exits(cluster.run(*export), 0)
        self.assertEqual(list(self.shared.glob("mine*")), [self.shared / "mine"])

    def test_a_checkpoint_stays_while_it_is_exported(self) -> None:
        cluster = self.cluster
        self.assert_exits(self.train(*PRUNES), 0)
        self.faults.arm("lockstep-worker", "write", "/model.safetensors", "hold")
        export = cluster.spawn("export", "export", self.out, "--to", self.shared / "mine")
        eventually(self.faults.fired)
        self.assert_exits(self.train(*PRUNES, "training.steps=3"), 0)
        self.assertEqual(self.kept_steps(), [2, 3])
        self.faults.release()
        self.assertEqual(export.wait(), 0)
        self.assert_exits(self.train(*PRUNES, "training.steps=4"), 0)
        self.assertEqual(self.kept_steps(), [4])

    def test_a_waiting_branch_keeps_its_checkpoint_though_the_coordinator_is_away(self) -> None:
        cluster = self.cluster
        self.start("a")
        self.submit_held(*PRUNES, step=15)
        eventually(lambda: self.kept_steps() == [10])
        branch = cluster.submit(*self.branch(10), output="branch")
        # Time for the news to reach the agent.
        time.sleep(0.5)
        cluster.kill_coordinator()
        self.faults.release()
        eventually((self.out / "model").exists)
        self.assertEqual(self.kept_steps(), [10, 40])
        cluster.start_coordinator()
        self.assert_exits(cluster.run("wait", branch), 0)
        self.assertTrue(cluster.weights("branch") == cluster.weights())

    def test_a_waiting_branch_keeps_its_checkpoint_in_a_job_of_lockstep_run(self) -> None:
        cluster = self.cluster
        self.assert_exits(self.train(*PRUNES), 0)
        self.start("")
        branch = cluster.submit(*self.branch(2), "training.steps=3", output="branch")
        descriptors = Path(f"/proc/{cluster.coordinator.pid}/fd")
        eventually(
            lambda: any(fd.resolve().name == "manifest.json" for fd in descriptors.iterdir())
        )
        self.assert_exits(self.train(*PRUNES, "training.steps=4"), 0)
        cluster.start_agent("a")
        self.assert_exits(cluster.run("wait", branch), 0)


class Owners(ClusterCase):
    def setUp(self) -> None:
        super().setUp()
        self.cluster.secure("127.0.0.1")
        self.start("")
        for name in ["ann", "bob"]:
            self.cluster.run("credentials", self.cluster.folder / "keys", "--add-user", name)

    def submit_as(self, user: str, output: str, *settings: str) -> subprocess.CompletedProcess[str]:
        arguments = self.cluster.job_arguments(*SHORT, *settings, output=output)
        token = self.cluster.folder / f"keys/users/{user}.token"
        return self.cluster.run("submit", *arguments, "--token-file", token)

    def train_as(self, user: str, output: str) -> None:
        submitted = self.submit_as(user, output)
        self.assert_exits(submitted, 0)
        self.assert_exits(self.cluster.run("wait", submitted.stdout.strip()), 0)

    def test_a_job_in_an_outer_folder_locks_nobody_out_of_theirs(self) -> None:
        queued = self.submit_as("ann", "runs/best/run1").stdout.strip()
        self.assert_exits(self.submit_as("bob", "runs"), 1, "runs/best/run1 belongs to ann")
        self.cluster.start_agent("a")
        self.assert_exits(self.cluster.run("wait", queued), 0)
        self.train_as("bob", "runs")
        for output in ["runs/best/run1", "runs/models/run1"]:
            self.train_as("ann", output)
        self.assert_exits(self.submit_as("ann", "runs/models/step-9"), 1, "belongs to bob")

    def test_a_queued_job_leaves_alone_a_run_that_another_user_has_moved_there(self) -> None:
        cluster = self.cluster
        cluster.start_agent("a")
        self.train_as("ann", "hers")
        cluster.run("drain", "a")
        job = self.submit_as("bob", "out", "training.steps=4", "checkpoint.keep=1").stdout.strip()
        (cluster.shared / "hers").rename(cluster.shared / "out")
        cluster.run("drain", "a", "--undo")
        self.assert_exits(cluster.run("wait", job), 1, "belongs to ann")
        self.assertEqual(cluster.checkpoints(), ["attempt-0001/step-00000002"])
        self.assert_exits(cluster.run("wait", cluster.submit(*SHORT, "training.steps=4")), 0)


if __name__ == "__main__":
    main()

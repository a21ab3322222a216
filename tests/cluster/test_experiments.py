"""Keeping the best model, and exporting, branching, sweeping and comparing runs."""

import json
import random
import shutil
import signal
import subprocess

from cluster import LOCKSTEP, ROOT, Json
from cluster_case import ClusterCase, main

OVERFITS = [
    "training.steps=400",
    "schedule.kind=constant",
    "optimizer.adamw.learning_rate=1e-2",
    "evaluation={every_steps: 5, patience: 4}",
    "checkpoint={keep: 1, keep_best: 2, every_steps: 7}",
]


class Experiments(ClusterCase):
    def setUp(self) -> None:
        super().setUp()
        self.shared = self.cluster.shared
        words = (ROOT / "LICENSE").read_text().split()
        for seed, (name, count) in enumerate({"few": 40, "held": 60, "other": 90}.items()):
            text = " ".join(random.Random(seed).choices(words, k=count))
            (self.shared / f"{name}.txt").write_text(text)
        self.text = [
            "data.tokenizer=bytes",
            f"data.train={self.shared}/few.txt",
            f"data.validation={self.shared}/held.txt",
        ]

    def train(self, output: str, *settings: str, code: int = 0) -> str:
        result = self.cluster.run("run", *self.cluster.job_arguments(*settings, output=output))
        self.assert_exits(result, code)
        return result.stderr

    def export(self, output: str, *flags: object, to: str = "exported") -> bytes:
        folder = self.shared / to
        result = self.cluster.run("export", self.shared / output, "--to", folder, *flags)
        self.assert_exits(result, 0)
        return (folder / "model.safetensors").read_bytes()

    def kept_steps(self, output: str = "out") -> set[int]:
        return {int(name[-8:]) for name in self.cluster.checkpoints(output)}

    def validations(self, output: str = "out") -> dict[int, float]:
        lines = self.cluster.metrics(output)
        return {one["step"]: one["validation_loss"] for one in lines if "validation_loss" in one}

    def losses(self, output: str) -> list[float]:
        return [line["loss"] for line in self.cluster.metrics(output)]

    def loss_of(self, model: object, *flags: object) -> float:
        return float(self.cluster.ask("eval", model, self.shared / "held.txt", *flags)["loss"])

    def test_an_overfitting_run_stops_by_itself_and_its_best_step_is_exported(self) -> None:
        cluster, settings = self.cluster, [*self.text, *OVERFITS]
        said = self.train("undisturbed", *settings)
        losses = self.validations("undisturbed")
        best, second, *_ = sorted(losses, key=losses.__getitem__)
        last = best + 4 * 5
        self.assertEqual(max(losses), last)
        self.assertIn(f"{losses[best]:.4f}, at step {best}.", said)
        self.assertIn("patience", said)

        # Killed after the best step, it still knows that step and its patience.
        self.start("ab")
        job = self.submit_held(*settings, step=last - 3)
        cluster.signal(job["workers"][0]["pid"], signal.SIGKILL)
        ended = self.assert_recovers(job["id"], *settings, restarts=1)
        self.assertEqual((ended["step"], ended["best_step"]), (last, best))
        self.assertEqual(self.kept_steps(), {best, second, last})
        self.assertIn(f"at step {best}", cluster.run("jobs").stdout)

        self.train("short", *settings, f"training.steps={best}")
        self.assertTrue(self.export("out", "--best") == cluster.weights("short"))
        self.assertAlmostEqual(self.loss_of(self.shared / "out", "--best"), losses[best], places=5)
        self.train("out", *settings)
        self.assertEqual(len(cluster.metrics()), last)
        other = f"data.validation={self.shared}/other.txt"
        self.assertIn("validated on other data", self.train("out", *settings, other, code=1))

    def test_validation_is_by_source_at_the_start_and_in_epochs(self) -> None:
        files = [self.shared / "held.txt", self.shared / "other.txt"]
        self.train(
            "out",
            *self.text,
            f"data.validation={json.dumps(list(map(str, files)))}",
            "training={epochs: 3, global_batch_size: 2}",
            "evaluation={at_start: true, every_epochs: 0.5}",
            "checkpoint={every_epochs: 1, every_steps: 0}",
        )
        lines = self.cluster.metrics()
        epoch = sum(line["tokens"] for line in lines) // 24 // 3
        self.assertEqual(self.kept_steps(), {-(-epoch * i // 2) for i in (1, 2, 3)})
        self.assertEqual(len(self.validations()), 6)
        flags = ["--tokenizer=bytes", "--sequence-length=24"]
        before = self.cluster.ask("eval", self.shared / "model", *files, *flags)["loss"]
        self.assertAlmostEqual(lines[0]["initial_validation_loss"], before, places=5)
        self.assertNotIn("initial_validation_loss", lines[1])
        for file in files:
            after = self.cluster.ask("eval", self.shared / "out/model", file)["loss"]
            self.assertAlmostEqual(lines[-1]["validation_losses"][str(file)], after, places=5)
        self.assertIn("needs validation", self.train("x", "checkpoint.keep_best=1", code=2))

    def test_a_branch_with_no_changes_repeats_its_parent(self) -> None:
        cluster = self.cluster
        self.train("parent")
        branch = [f"branch_from.output_dir={self.shared}/parent", "branch_from.step=20"]
        self.train("same", *branch)
        self.assertEqual(self.losses("same"), self.losses("parent")[20:])
        self.assertTrue(cluster.weights("same") == cluster.weights("parent"))

        rate = "optimizer.adamw.learning_rate=1e-4"
        self.assertIn("branch_from", self.train("parent", rate, code=1))
        self.train("slower", *branch, rate, "resources.workers=1")
        self.assertAlmostEqual(self.losses("slower")[0], self.losses("parent")[20], places=5)
        self.assertNotAlmostEqual(self.losses("slower")[1], self.losses("parent")[21], places=5)
        self.assertIn("beginning of its own data", self.train("other", *branch, *self.text))
        self.assertIn("step 20, 30 or 40", self.train("x", branch[0], "branch_from.step=7", code=2))
        self.assertIn("model.lora", self.train("x", *branch, "model.lora.rank=2", code=1))

        # Half the batch takes the first half of the same sequences, and outlives its parent.
        half = [*branch, "training.global_batch_size=3", "schedule.kind=constant"]
        self.train("unbroken", *half)
        self.train("half", *half, "training.steps=25")
        shutil.rmtree(self.shared / "parent")
        self.train("half", *half)
        self.assertTrue(cluster.weights("half") == cluster.weights("unbroken"))

    def test_a_running_jobs_checkpoint_is_exported_evaluated_and_sampled(self) -> None:
        cluster, out = self.cluster, self.shared / "out"
        settings = [
            *self.text,
            "model={lora: {rank: 2}, add_tokens: [<x>]}",
            "schedule.kind=constant",
        ]
        self.train("short", *settings, "training.steps=10")
        self.start("ab")
        job = self.submit_held(*settings)["id"]
        self.assertTrue(self.export("out", "--step=10") == cluster.weights("short"))
        want = self.loss_of(self.shared / "exported")
        for model in [self.shared / "short/adapter", next(out.glob("checkpoints/*/step-*10"))]:
            self.assertAlmostEqual(self.loss_of(model), want, places=5)
        texts = [
            cluster.run("sample", model, "--prompt=The", *flags).stdout
            for model, *flags in [(self.shared / "exported",), (out, "--step=10")]
        ]
        self.assertEqual(texts[0], texts[1])
        self.assertGreater(len(texts[0]), 5)
        self.assert_exits(cluster.run("export", out, "--to", self.shared / "model"), 1, "exists")
        self.faults.release()
        self.assert_exits(cluster.run("wait", job), 0)
        shutil.copy(self.shared / "exported/model.safetensors", self.shared / "model")
        self.assert_exits(cluster.run("export", out, "--to", out / "x"), 1, "model")
        self.assertEqual(list(out.glob("x*")), [])

    def test_eval_takes_fields_and_a_chat_remembers(self) -> None:
        model = [self.shared / "model", "--tokenizer=bytes"]
        for name, keys in {"plain": ["prompt", "completion"], "own": ["q", "a"]}.items():
            record = dict(zip(keys, ["Who?", "Me."], strict=True))
            (self.shared / f"{name}.jsonl").write_text(json.dumps(record))
        self.assertEqual(
            self.cluster.ask(
                "eval", *model, self.shared / "own.jsonl", "--fields=prompt=q,completion=a"
            ),
            self.cluster.ask("eval", *model, self.shared / "plain.jsonl"),
        )
        # Only a template can show which messages the model is given.
        template = self.shared / "count.jinja"
        template.write_text(
            "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
            "{% if messages | length == 4 and messages[0].content == 'Be' %}"
            "{{ raise_exception('after ' + messages[1].content) }}{% endif %}"
        )
        chat = ["sample", *model, "--chat", "--chat-template", template, "--max-tokens=3"]
        result = subprocess.run(
            [LOCKSTEP, *map(str, chat), "--system=Be"],
            input="one\r\n\ntwo\n",
            capture_output=True,
            text=True,
            env=self.cluster.environment,
        )
        self.assert_exits(result, 1, "after one")
        self.assertTrue(result.stdout.endswith("\n"))

    def test_a_sweep_is_compared_and_a_later_job_takes_a_model_that_is_yet_to_be_made(self) -> None:
        cluster = self.cluster
        self.start("")
        sweep = ["sweep", *cluster.job_arguments(*self.text, "training.steps=4")]
        wrong = cluster.run(*sweep, "--vary=training.global_batch_size=2,0")
        self.assert_exits(wrong, 2, "--vary training.global_batch_size=0")
        self.assertEqual(cluster.ask("jobs")["jobs"], [])
        axes = [
            "--vary=training.seed=1, 2",
            "--vary=schedule={kind: wsd, decay_steps: 2},{kind: linear}",
        ]
        jobs = cluster.run(*sweep, *axes).stdout.split()
        self.assertEqual(len(jobs), 4)
        folder = cluster.ask("status", jobs[3])["spec"]["output_dir"]
        follows = cluster.job_arguments(
            f"model.path={folder}/model", "training.epochs=1", output="later"
        )
        later = cluster.ask("submit", *follows, "--after", jobs[3])
        self.assertIn(jobs[3], later["message"])
        cluster.kill_coordinator()
        self.start("a", slots=2)
        self.assert_exits(cluster.run("wait", later["id"]), 0)

        runs: list[Json] = cluster.ask("compare", *jobs, folder)["runs"]
        self.assertEqual([run["settings"]["training.seed"] for run in runs], list("11222"))
        self.assertEqual(
            runs[0]["settings"],
            {"schedule.decay_steps": "2", "schedule.kind": "wsd", "training.seed": "1"},
        )
        for key in ["loss", "step", "best_validation_loss", "settings"]:
            self.assertEqual(runs[3][key], runs[4][key])
        self.assertRegex(cluster.run("compare", *jobs).stdout, r"RUN .*training.seed .*BEST")
        self.assert_exits(cluster.run("comprae"), 2, "`lockstep compare`")

    def test_a_job_ends_with_a_checkpoint_at_its_time_limit(self) -> None:
        said = self.train("out", "training.steps=1000000", "resources.max_hours=0.001", code=1)
        self.assertIn("resources.max_hours", said)
        self.assertIn(len(self.cluster.metrics()) or None, self.kept_steps() or {None})


if __name__ == "__main__":
    main()

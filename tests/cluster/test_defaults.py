"""What a job gets for the rates, length and batch that it does not name."""

import contextlib
import json
import re
import shutil
import signal
import sqlite3

from cluster import ROOT, Json
from cluster_case import ClusterCase, main

SMALLEST = """
model: {path: model}
data: {train: chats.jsonl, tokenizer: bytes, chat_template: plain}
training: {epochs: 1}
resources: {device: cpu, threads: 1}
output_dir: out
"""
FORMER = [
    "optimizer.adamw={learning_rate: 3e-4, weight_decay: 0.1}",
    "schedule.warmup_steps=0",
    "data.sequence_length=1024",
    "training.global_batch_size=8",
]


class Defaults(ClusterCase):
    def setUp(self) -> None:
        super().setUp()
        self.shared = self.cluster.shared
        self.cluster.job_file.write_text(SMALLEST)
        config = self.shared / "model/config.json"
        positions = {"max_position_embeddings": 2048}
        config.write_text(json.dumps(json.loads(config.read_text()) | positions))
        self.write_chats([9] * 70)

    def write_chats(self, answer_lengths: list[int], name: str = "chats.jsonl") -> str:
        records = [
            {"instruction": f"Say {index}.", "output": "a" * length}
            for index, length in enumerate(answer_lengths)
        ]
        (self.shared / name).write_text("".join(json.dumps(one) + "\n" for one in records))
        return str(self.shared / name)

    def command(self, name: str, *settings: str, output: str = "out") -> str:
        result = self.cluster.run(name, *self.cluster.job_arguments(*settings, output=output))
        self.assert_exits(result, 0)
        return result.stdout + result.stderr

    def saved_spec(self, output: str = "out") -> Json:
        saved = json.loads((self.shared / output / "lockstep-job/job.json").read_text())
        spec: Json = saved["job"]["spec"]
        return spec

    def assert_size(self, spec: Json, length: int, batch: int, packing: bool) -> None:
        data = spec["data"]
        found = (data["sequence_length"], spec["training"]["global_batch_size"], data["packing"])
        self.assertEqual(found, (length, batch, packing))

    def test_rates_follow_what_trains_and_are_printed(self) -> None:
        pair = {"prompt": "Who?", "chosen": "Me.", "rejected": "You."}
        (self.shared / "pairs.jsonl").write_text(json.dumps(pair))
        dpo = ["training.objective=dpo", f"data.train={self.shared}/pairs.jsonl"]
        lora = "model.lora.rank=2"
        for index, (settings, rate, warm_up_steps, decay) in enumerate(
            [
                (["model.init=random"], 3e-4, 1, 0.1),
                ([], 2e-5, 2, 0.1),
                ([lora], 2e-4, 2, 0),
                (dpo, 1e-5, 2, 0),
                ([*dpo, lora], 2e-5, 2, 0),
                (["schedule.kind=linear"], 2e-5, 1, 0.1),
            ]
        ):
            with self.subTest(settings):
                said = self.command("run", *settings, "training.steps=20", output=str(index))
                rates = [line["learning_rate"] for line in self.cluster.metrics(str(index))]
                self.assertEqual((max(rates), rates.index(max(rates)) + 1), (rate, warm_up_steps))
                self.assertRegex(said, f"learning rate is {rate}, .*weight decay of {decay}\\.")
        config = self.shared / "model/config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_size": 2048}))
        self.assertIn("learning rate is 1e-06,", self.command("preview", *dpo))

    def test_every_command_cuts_no_example_and_gives_few_chats_tens_of_steps(self) -> None:
        lengths = [1200] + [9] * 69
        self.write_chats(lengths)
        for name in ["preview", "plan"]:
            said = self.command(name)
            self.assertIn("2 examples of up to 1280 tokens", said)
            self.assertIn("2e-05", said)
        self.assertRegex(self.command("preview"), r"(?s)too long, and cut +0\n.*35 steps")

        settings = ["resources.workers=2", "checkpoint.every_steps=10"]
        self.start("ab")
        arguments = self.cluster.job_arguments(*settings)
        checked = self.cluster.ask("submit", *arguments, "--validate-only")
        self.assert_size(checked["spec"], 1280, 2, packing=False)
        job = self.submit_held(*settings)
        self.cluster.signal(job["workers"][0]["pid"], signal.SIGKILL)
        self.assert_size(
            self.assert_recovers(job["id"], *settings, restarts=1)["spec"], 1280, 2, False
        )
        lines = self.cluster.metrics()
        self.assertEqual(len(lines), 35)
        # Each answer's bytes, and the end of its turn.
        self.assertEqual(sum(line["tokens"] for line in lines), sum(lengths) + len(lengths))

    def test_the_workers_find_a_long_example_at_the_end_of_a_large_file(self) -> None:
        self.write_chats([100] * 9000 + [1500])
        self.start("a")
        job = self.cluster.submit("training.steps=1")
        self.assert_exits(self.cluster.run("wait", job), 0)
        self.cluster.kill_coordinator()
        self.start("")
        for spec in [self.cluster.ask("status", job)["spec"], self.saved_spec()]:
            self.assert_size(spec, 1536, 8, packing=True)

    def test_the_length_covers_validation_and_ends_at_the_positions_or_the_memory(self) -> None:
        held_out = "data.validation=" + self.write_chats([1100], "held.jsonl")
        self.assertIn("up to 1152 tokens", self.command("preview", held_out))
        self.write_chats([30000] + [9] * 69)
        self.assertIn("sequence length of 2048, and cut", self.command("preview"))

        def planned_length(gpu: str, *settings: str) -> int:
            model = "model={path: null, preset: qwen2.5-7b, lora: {rank: 8}}"
            job = self.cluster.job_arguments(model, "resources.device=cuda", *settings)
            result = self.cluster.run("plan", *job, "--gpu", gpu)
            return int(re.findall(r"of up to (\d+) tokens", result.stdout)[0]) * (
                result.returncode == 0
            )

        self.assertEqual(planned_length("rtx4090"), 30080)
        plain = "tuning={tile_tokens: 0, offload: none}"
        longest = planned_length("rtx4090", plain)
        self.assertTrue(1024 < longest < 30000, longest)
        self.assertEqual(
            planned_length("rtx4090", plain, f"data.sequence_length={longest + 64}"), 0
        )

    def test_a_batch_that_is_named_stays_and_short_text_gets_a_smaller_one(self) -> None:
        named = self.command("preview", "training.global_batch_size=2")
        self.assertIn("2 sequences of 1024 tokens", named)
        tokens = [f"data.train={self.shared}/tokens.bin", "data.sequence_length=24"]
        # The shard holds 140 sequences.
        self.assertIn("5 sequences of 24", self.command("preview", *tokens))
        self.assertIn("8 sequences of 24", self.command("preview", *tokens, "training.steps=3"))

    def test_a_folder_and_its_branches_keep_the_settings_that_it_began_with(self) -> None:
        cluster, constant = self.cluster, "schedule.kind=constant"
        self.write_chats([200] * 40)
        self.command("run", *FORMER, constant, "training.steps=4", output="unbroken")
        self.command("run", *FORMER, constant, "training.steps=2")
        branch = f"branch_from.output_dir={self.shared}/out"
        self.command("run", branch, constant, "training.steps=4", output="branch")
        self.command("run", constant, "training.steps=4")
        for output in ["out", "branch"]:
            self.assertTrue(cluster.weights(output) == cluster.weights("unbroken"), output)

        other = "data.train=" + self.write_chats([1100] * 3, "other.jsonl")
        self.command("run", branch, other, constant, "training.steps=5", output="other")
        self.assert_size(self.saved_spec("other"), 1152, 1, packing=False)

        shutil.copytree(ROOT / "tests/stored/v1", self.shared / "v1")
        cluster.job_file = self.shared / "v1/job.yaml"
        left_out = ["optimizer=", "data.sequence_length=", "training.global_batch_size="]
        self.command("run", *left_out, "training.steps=7", output="v1/out")
        self.assertEqual(cluster.metrics("v1/out")[-1]["learning_rate"], 0.02)

    def test_a_job_that_waits_in_an_earlier_releases_database_keeps_its_defaults(self) -> None:
        cluster = self.cluster
        self.start("")
        first = cluster.submit("training.steps=1")
        old, new = (
            cluster.ask("submit", *cluster.job_arguments(output=name), "--after", first)["id"]
            for name in ["old", "new"]
        )
        cluster.kill_coordinator()
        with contextlib.closing(sqlite3.connect(cluster.folder / "state/lockstep.db")) as database:
            (row,) = database.execute("SELECT resolved FROM inputs WHERE job = ?", [old]).fetchone()
            # Without its last field, defaults_version, the row is as that release wrote it.
            self.assertEqual(row[-2:], bytes([10 << 3, 1]))
            database.execute("UPDATE inputs SET resolved = ? WHERE job = ?", [row[:-2], old])
            database.commit()
        self.start("a")
        for job in [old, new]:
            self.assert_exits(cluster.run("wait", job), 0)
        self.assert_size(self.saved_spec("new"), 1024, 2, packing=False)
        self.command("run", *FORMER, output="named")
        self.assert_size(self.saved_spec("old"), 1024, 8, packing=True)
        self.assertTrue(cluster.weights("old") == cluster.weights("named"))

    def test_it_says_when_validation_ends_worse_than_it_began(self) -> None:
        (self.shared / "same.txt").write_text("Say aaaaaaaaa" * 9)
        same = f"data.validation={self.shared}/same.txt"
        rate = "optimizer.adamw.learning_rate="
        self.assertNotIn("worse", self.command("run", same, rate + "1e-3", output="better"))
        (self.shared / "other.txt").write_text("ZQXJ" * 30)
        other = f"data.validation={self.shared}/other.txt"
        said = self.command("run", other, rate + "3e-2")
        first, *_, last = self.cluster.metrics()
        losses = f"{last['validation_loss']:.4f}, against {first['initial_validation_loss']:.4f}"
        self.assertIn(f"worse than it began: {losses}", said)

    def test_one_hard_example_in_the_last_step_is_not_called_a_worse_model(self) -> None:
        hard = {"instruction": "Say it.", "output": "a" * 20 + "Z"}
        with (self.shared / "chats.jsonl").open("a") as file:
            file.write(json.dumps(hard))
        self.command("run", "optimizer.adamw.learning_rate=2e-2", output="trained")
        settings = [f"model.path={self.shared}/trained/model", "data.shuffle=false"]
        said = self.command("run", *settings, "training.global_batch_size=1", "data.packing=false")
        first, *_, last = self.cluster.metrics()
        self.assertGreater(last["loss"], first["loss"] + 1)
        self.assertNotIn("worse", said)

    def test_the_readmes_job_takes_25_chats(self) -> None:
        self.cluster.job_file = ROOT / "config/examples/lora.yaml"
        settings = [f"model.path={self.shared}/model", "data.tokenizer=bytes"]
        self.command("run", *settings, "data.train=" + self.write_chats([9] * 25))
        lines = self.cluster.metrics()
        self.assertGreaterEqual(len(lines), 20)
        self.assertIn("validation_loss", lines[-1])


if __name__ == "__main__":
    main()

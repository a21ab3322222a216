"""Tiles and offloading through the real programs: what is learned, and the memory that it takes."""

import json
import os
import subprocess
import unittest

import numpy as np
from cluster import LOCKSTEP
from model_case import GOLDEN, ModelCase, chat, update_json

SAVINGS = "tuning={tile_tokens: 16, offload: activations}"


class LongSequenceTest(ModelCase):
    def copy_deep_model(self, family: str, **changes: int) -> None:
        """With random weights, and blocks enough for some inputs to go to the host."""
        config = self.copy_model(family) / "config.json"
        update_json(config, num_hidden_layers=4, layer_types=None, **changes)
        job = json.loads((self.folder / "job.yaml").read_text())
        update_json(self.folder / "job.yaml", model=job["model"] | {"init": "random"})

    def assert_same_losses(self, got: str, want: str) -> None:
        for key in ("loss", "grad_norm", "validation_loss"):
            np.testing.assert_allclose(self.column(key, got), self.column(key, want), rtol=2e-5)

    def test_every_objective_learns_the_same(self) -> None:
        self.copy_deep_model("llama")
        self.copy_model("qwen2", "teacher")
        pairs = GOLDEN / "preference/texts.jsonl"
        for name, settings in {
            "next_token": ["model.lora.dropout=0.2", "model.quantize=nf4"],
            "distill": ["training.distill.teacher.path=teacher"],
            "orpo": [f"data.train={pairs}", f"data.validation={pairs}"],
        }.items():
            with self.subTest(name):
                settings += [f"training.objective={name}"]
                self.train(*settings, f"output_dir={name}")
                self.train(*settings, f"output_dir={name}-saving", SAVINGS)
                self.assert_same_losses(f"{name}-saving", name)

    def test_a_job_resumes_with_them_and_without(self) -> None:
        self.copy_deep_model("mixtral")
        common = ["resources.workers=2", "tuning.sharding=gradients", "evaluation.every_steps=2"]
        self.train(*common, "training.steps=6", "output_dir=plain")
        for steps, tuning in ((2, []), (4, [SAVINGS]), (6, [])):
            self.train(*common, f"training.steps={steps}", *tuning)
        self.assert_same_losses("out", "plain")
        np.testing.assert_allclose(
            self.column("router_balance_loss"), self.column("router_balance_loss", "plain"), 1e-5
        )

    def test_a_chat_of_half_a_million_tokens_is_previewed_whole(self) -> None:
        self.copy_deep_model("llama")
        turns = [
            turn for i in range(12_500) for turn in chat(f"Is {i:5} odd?", "No...")["messages"]
        ]
        self.write_records("long.jsonl", [{"messages": turns}])
        before = os.times().children_user
        data = "data={train: long.jsonl, validation: null, sequence_length: 524288}"
        settings = ["evaluation.at_start=false", "training.global_batch_size=1"]
        shown = self.train(data, *settings, command="preview")
        self.assertEqual(shown.count("[[No...<|im_end|>]]"), 12_500)
        # Decoding it from the start for each turn takes minutes.
        self.assertLess(os.times().children_user - before, 20)

    def test_peak_memory_is_within_a_tenth_of_the_plan(self) -> None:
        # Many narrow experts and a short window make a step cheap beside its memory.
        sizes = {"hidden_size": 256, "head_dim": 16, "intermediate_size": 48}
        self.copy_deep_model("mixtral", num_local_experts=128, sliding_window=8, **sizes)
        tokens = np.random.default_rng(1).integers(0, 256, 50_000, np.uint16)
        tokens.tofile(self.folder / "tokens.bin")
        for length in (3072, 30720):
            settings = [
                "data={train: tokens.bin, validation: null}",
                f"data.sequence_length={length}",
                "training={steps: 1, global_batch_size: 1}",
                "evaluation.at_start=false",
                "tuning={tile_tokens: 2048, offload: activations}",
                f"output_dir=out-{length}",
            ]
            flags = [f"--set={setting}" for setting in settings]
            plan = json.loads(self.lockstep("plan", "job.yaml", "--json", *flags).stdout)
            environment = os.environ | {
                "CUDA_VISIBLE_DEVICES": "",
                "LOCKSTEP_CACHE_DIR": str(self.folder / "cache"),
            }
            command = [LOCKSTEP, "run", "job.yaml", *flags]
            with subprocess.Popen(command, cwd=self.folder, env=environment) as run:
                # The largest of the process and those that it waited for: its worker.
                _, status, usage = os.wait4(run.pid, 0)
            self.assertEqual(status, 0)
            print(f"{length} tokens: {1024 * usage.ru_maxrss} of {plan['bytes_per_worker']} bytes")
            self.assertAlmostEqual(1024 * usage.ru_maxrss / plan["bytes_per_worker"], 1, delta=0.1)


if __name__ == "__main__":
    unittest.main()

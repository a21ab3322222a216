"""LoRA's dropout and modules_to_save."""

import json
import shutil
import unittest
from typing import Any

import numpy as np
from model_case import (
    ADAPTER_WEIGHTS,
    EMBEDDING,
    GOLDEN,
    HEAD,
    PEFT,
    ModelCase,
    chat,
    read_tensors,
    update_json,
)
from test_experts import THREE_WORKERS, ExpertsCase, on, read_json

FOLDER = GOLDEN / "lora_options"
WANT = read_json(FOLDER / "expected.json")
DROPOUT = ("model.lora.dropout=0.25", "training.seed=5")
CONFIG = "adapter/adapter_config.json"


class DropoutTest(ExpertsCase):
    def test_it_follows_pytorch_with_the_same_masks(self) -> None:
        for family, layout in (
            ("llama", ()),
            ("llama", (*THREE_WORKERS, "tuning={sharding: weights, recompute: blocks}")),
            ("gpt2", ("training.micro_batch_size=3", "tuning.recompute=mlp")),
            ("mistral", ("resources.threads=2",)),
        ):
            with self.subTest(family, layout=layout):
                adapter = f"model.adapter={GOLDEN / family / 'adapter'}"
                self.assert_follows(WANT[family], on(family), adapter, *DROPOUT, *layout)
                self.assertEqual(read_json(self.folder / "out" / CONFIG)["lora_dropout"], 0.25)

    def test_experts_have_the_same_losses_on_any_layout(self) -> None:
        job = (on("qwen3_moe"), f"model.adapter={GOLDEN}/qwen3_moe/adapter", "training.steps=5")
        self.train_anew(*job)
        without = self.column("loss")
        self.train_anew(*job, *DROPOUT)
        alone = self.column("loss")
        self.assertGreater(abs(alone[0] - without[0]), 1e-4)
        self.train_anew(*job, *DROPOUT, *THREE_WORKERS, "tuning.recompute=blocks")
        np.testing.assert_allclose(self.column("loss"), alone, rtol=0, atol=1e-5)
        self.assertEqual(read_json(self.folder / "out" / CONFIG)["lora_dropout"], 0)

    def test_a_rate_out_of_range_is_refused(self) -> None:
        for rate in (-0.1, 1):
            self.assert_refused("at most 0.99", on("llama"), f"model.lora.dropout={rate}")

    def test_a_job_that_began_without_the_adapters_dropout_goes_on_without(self) -> None:
        shutil.copytree(GOLDEN / "llama/adapter", self.folder / "adapter")
        job = (on("llama"), "model.adapter=adapter", "schedule.kind=constant")
        self.train(*job, "training.steps=4", "output_dir=whole")
        # This stores what a release that ignored lora_dropout did.
        self.train(*job, "training.steps=2")
        update_json(self.folder / CONFIG, lora_dropout=0.5)
        self.assertIn("began without it", self.train(*job, "training.steps=4"))
        self.assertEqual(self.column("loss"), self.column("loss", "whole"))
        self.train(*job, "training.steps=4", "model.lora.dropout=0")
        self.train(*job, "training.steps=4", "output_dir=new")
        self.assertNotEqual(self.column("loss", "new")[0], self.column("loss")[0])


class DropoutOnChatsTest(ModelCase):
    JOB = ("model.adapter=model/adapter", "training={steps: 4, global_batch_size: 7}")

    def setUp(self) -> None:
        super().setUp()
        self.copy_model("llama")
        self.write_records(
            "chats.jsonl", [chat("a" * (i * 7 % 20), "b" * (1 + i % 5)) for i in range(28)]
        )

    def test_examples_and_pairs_that_share_rows_have_the_same_losses_on_any_layout(self) -> None:
        pairs = [{"prompt": "p" * i, "chosen": "yes", "rejected": "no" * i} for i in range(1, 15)]
        self.write_records("pairs.jsonl", pairs)
        dpo = ("training.objective=dpo", "data={train: pairs.jsonl, validation: pairs.jsonl}")
        for name, data in (("chats", ("data.packing=false",)), ("pairs", dpo)):
            with self.subTest(name):
                self.train(*self.JOB, *data, f"output_dir={name} without")
                self.train(*self.JOB, *data, *DROPOUT, f"output_dir={name}")
                self.train(*self.JOB, *data, *DROPOUT, *THREE_WORKERS, f"output_dir={name} on 3")
                np.testing.assert_allclose(
                    self.column("loss", f"{name} on 3"), self.column("loss", name), atol=1e-5
                )
                # Nothing is dropped in validation, nor in the reference's pass.
                self.assertAlmostEqual(
                    self.column("initial_validation_loss", name)[0],
                    self.column("initial_validation_loss", f"{name} without")[0],
                    delta=1e-6,
                )

    def test_each_step_has_other_masks_and_resuming_repeats_them(self) -> None:
        self.write_records("chats.jsonl", [chat("Is it?", "It is.")] * 28)
        job = (*self.JOB, *DROPOUT, "data.packing=false", "training.precision=bf16")
        self.train(*job, "optimizer.adamw.learning_rate=0", "output_dir=still")
        self.assertEqual(len(set(self.column("loss", "still"))), 4)
        self.train(*job, "output_dir=whole")
        self.train(*job, "training.steps=2")
        self.assertIn("Resuming from step 2", self.train(*job))
        resumed, whole = (self.folder / name / "adapter" for name in ("out", "whole"))
        self.assertEqual(
            (resumed / ADAPTER_WEIGHTS).read_bytes(), (whole / ADAPTER_WEIGHTS).read_bytes()
        )


class SavedModulesTest(ExpertsCase):
    def test_they_follow_peft_and_are_written_as_it_writes_them(self) -> None:
        for i, name in enumerate(("tied", "untied", "transposed", "nf4", "router", "nested")):
            want = WANT[name]
            job = [on(want["family"]), f"model.adapter={FOLDER / name}"]
            job += ["model.quantize=nf4"] * (name == "nf4")
            sharding = f"tuning.sharding={('weights', 'gradients')[i % 2]}"
            with self.subTest(name):
                self.assert_follows(want, *job, *THREE_WORKERS, sharding)
                self.assert_follows(want, *job)
                for kept in ("out/adapter", "out"):
                    self.assertAlmostEqual(self.loss_of(kept), want["trained_loss"], delta=1e-5)
                theirs = read_tensors(FOLDER / name / ADAPTER_WEIGHTS)
                ours = read_tensors(self.folder / "out/adapter" / ADAPTER_WEIGHTS)
                self.assertLessEqual(ours.keys() - theirs.keys(), {PEFT + EMBEDDING, PEFT + HEAD})
                for tensor, values in theirs.items():
                    self.assertEqual(ours[tensor].shape, values.shape, tensor)

    def test_what_cannot_be_saved_is_refused(self) -> None:
        for family, modules, words, more in (
            ("llama", "[lm_head, proj]", 'modules_to_save[1] is "proj", which is no module', ()),
            ("llama", "[layers]", "no target for an adapter", ()),
            ("llama", "[norm]", "model.freeze names too", ("model.freeze=model.norm.*",)),
            ("qwen3_moe", "[down_proj]", "experts can only have adapters", ()),
        ):
            self.assert_refused(words, on(family), f"model.lora.modules_to_save={modules}", *more)


class SavedTablesTest(ModelCase):
    def config(self) -> Any:
        return json.loads((self.folder / "out" / CONFIG).read_text())

    def test_a_tied_embedding_stays_tied_by_either_name(self) -> None:
        model = self.copy_model("llama")
        self.train("model.lora.modules_to_save=lm_head")
        self.assertEqual(self.config()["modules_to_save"], ["lm_head", "model.embed_tokens"])
        self.assertTrue(self.config()["ensure_weight_tying"])
        adapter = read_tensors(self.folder / "out/adapter" / ADAPTER_WEIGHTS)
        merged = read_tensors(self.folder / "out/model/model.safetensors")
        self.assertNotIn(HEAD, merged)
        for name in (EMBEDDING, HEAD):
            np.testing.assert_array_equal(adapter[PEFT + name], merged[EMBEDDING])
        before = read_tensors(model / "model.safetensors")[EMBEDDING]
        self.assertTrue((before != merged[EMBEDDING]).any(axis=1).all())
        self.assert_exports_have_its_loss()
        self.lockstep("sample", "out/adapter", "--prompt=Is", "--max-tokens=2")
        self.lockstep("export", "out", "--to=again")
        self.assertEqual(self.evaluate("again"), self.evaluate("out/model"))

    def test_added_tokens_train_in_the_table_that_is_not_saved(self) -> None:
        self.copy_model("mistral")
        self.write_records("chats.jsonl", [chat(f"{i}<a>", "<b><c>") for i in range(16)])
        self.train("model.lora.modules_to_save=embed_tokens", "model.add_tokens=[<a>, <b>, <c>]")
        self.assertEqual(self.config()["trainable_token_indices"], {"lm_head": [260, 261, 262]})
        self.assert_exports_have_its_loss()
        self.train("model.adapter=out/adapter", "output_dir=next")
        self.assertAlmostEqual(
            self.column("initial_validation_loss", "next")[0],
            self.column("validation_loss")[-1],
            places=5,
        )


if __name__ == "__main__":
    unittest.main()

"""Gemma 4 against what transformers and PEFT made of the same weights and batches."""

import json
import unittest
from pathlib import Path
from typing import Any

import numpy as np
from model_case import (
    ADAPTER_WEIGHTS,
    GOLDEN,
    PEFT,
    ModelCase,
    Tensors,
    read_tensors,
    update_json,
    write_tensors,
)
from test_experts import THREE_WORKERS, WEIGHTS, ExpertsCase, on, read_json, shapes_in

# Between them, each sharding and recomputation.
LAYOUTS = {
    "gemma4_e2b": "tuning={sharding: weights, recompute: blocks}",
    "gemma4_e4b": "tuning={sharding: gradients, recompute: activations}",
    "gemma4_31b": "tuning={sharding: optimizer, recompute: mlp}",
    "gemma4_a4b": "tuning={sharding: weights, recompute: blocks}",
}
PER_LAYER_TABLE = "model.embed_tokens_per_layer.weight"


def all_tensors(folder: Path) -> Tensors:
    files = sorted(folder.glob("model*.safetensors"))
    return {name: values for path in files for name, values in read_tensors(path).items()}


class GemmaTrainingTest(ExpertsCase):
    def test_each_variant_follows_transformers_and_exports_the_tensors_it_came_with(self) -> None:
        for variant, tuning in LAYOUTS.items():
            with self.subTest(variant):
                want = read_json(GOLDEN / variant / "expected.json")
                self.assert_follows(want, on(variant), *THREE_WORKERS, tuning)
                self.assertEqual(self.loss_of("out"), self.loss_of("out/model"))
                before = all_tensors(GOLDEN / variant)
                after = all_tensors(self.folder / "out/model")
                self.assertEqual(after.keys(), before.keys())
                for name, values in after.items():
                    is_fixed = any(word in name for word in ("vision", "audio", "layer_scalar"))
                    self.assertEqual(np.array_equal(values, before[name]), is_fixed, name)

    def test_each_variant_follows_peft_and_exports_the_adapter_it_came_with(self) -> None:
        for variant in LAYOUTS:
            adapter = GOLDEN / variant / "adapter"
            with self.subTest(variant):
                want = read_json(adapter / "expected.json")["lora"]
                self.assert_follows(want, on(variant), f"model.adapter={adapter}")
                self.assertEqual(
                    shapes_in(self.folder / "out/adapter" / ADAPTER_WEIGHTS),
                    shapes_in(adapter / ADAPTER_WEIGHTS),
                )

    def test_packed_chats_score_as_they_do_singly(self) -> None:
        for variant in LAYOUTS:
            want = read_json(GOLDEN / variant / "expected.json")["chats"]
            self.train_anew(
                on(variant),
                f"data.train={GOLDEN / 'chats.jsonl'}",
                "data={tokenizer: bytes, chat_template: chatml, sequence_length: 256}",
                "training={steps: null, epochs: 1, global_batch_size: 16}",
            )
            for key in ("loss", "grad_norm"):
                np.testing.assert_allclose(self.column(key), [want[key]], 1e-5, err_msg=variant)

    def test_sharded_weights_resume_on_fewer_workers(self) -> None:
        job = (on("gemma4_e4b"), "schedule.kind=constant", "tuning.sharding=weights")
        self.train(*job, "training.steps=6", "output_dir=whole")
        self.train(*job, "training.steps=3", *THREE_WORKERS)
        self.train(*job, "training.steps=6", "resources.workers=2")
        np.testing.assert_allclose(self.column("loss"), self.column("loss", "whole"), atol=1e-5)

    def test_fp8_and_compact_state_stay_near_fp32(self) -> None:
        for variant in ("gemma4_e2b", "gemma4_a4b"):
            job = (on(variant), "data.sequence_length=32", "training.steps=5")
            self.train(*job, f"output_dir={variant}")
            self.train_anew(*job, "training.precision=fp8", "optimizer.state=compact")
            np.testing.assert_allclose(self.column("loss"), self.column("loss", variant), atol=0.1)

    def test_dpo_with_nf4_starts_at_its_reference_and_learns(self) -> None:
        self.train(
            on("gemma4_e4b"),
            "model={lora: {rank: 2}, quantize: nf4}",
            f"data.train={GOLDEN / 'preference/texts.jsonl'}",
            "data={tokenizer: bytes, sequence_length: 48}",
            "training={objective: dpo, steps: 8, global_batch_size: 5}",
        )
        self.assertAlmostEqual(self.column("loss")[0], np.log(2), delta=1e-5)
        self.assertLess(min(self.column("loss")), 0.6)

    def test_distillation_caps_both_models_logits(self) -> None:
        teacher = {"teacher": {"path": str(GOLDEN / "gemma4_31b")}}
        self.train(
            on("gemma4_31b"),
            "training={objective: distill, steps: 1}",
            f"training.distill={json.dumps(teacher)}",
        )
        want = read_json(GOLDEN / "gemma4_31b/expected.json")["losses"][0]
        self.assertAlmostEqual(self.column("cross_entropy")[0], want, delta=1e-5)
        self.assertAlmostEqual(self.column("teacher_divergence")[0], 0, delta=1e-6)


class GemmaFilesTest(ModelCase):
    def test_published_keys_for_the_global_heads_mean_the_same(self) -> None:
        path = self.copy_model("gemma4_31b") / "config.json"
        want = self.evaluate("model")["loss"]
        config = read_json(path) | {"global_head_dim": 16, "num_global_key_value_heads": 1}
        del config["per_layer_config"]
        path.write_text(json.dumps(config))
        self.assertEqual(self.evaluate("model")["loss"], want)

    def test_a_borrowers_own_keys_are_not_used_but_are_exported(self) -> None:
        model = self.copy_model("gemma4_e4b")
        self.train("model.adapter=model/adapter", "output_dir=without")
        attention = "model.layers.2.self_attn."
        unused = {
            attention + "k_proj.weight": np.full((32, 32), 2.0),
            attention + "v_proj.weight": np.full((32, 32), 3.0),
            attention + "k_norm.weight": np.full(16, 4.0),
        }
        write_tensors(model / WEIGHTS, read_tensors(model / WEIGHTS) | unused)
        adapter = model / "adapter" / ADAPTER_WEIGHTS
        idle = {f"{PEFT}{attention}k_proj.lora_A.weight": np.ones((2, 32))}
        write_tensors(adapter, read_tensors(adapter) | idle)
        self.train("model.adapter=model/adapter")
        self.assertEqual(self.column("loss"), self.column("loss", "without"))
        exported = all_tensors(self.folder / "out/model")
        for name, values in unused.items():
            np.testing.assert_array_equal(exported[name], values)

    def test_added_tokens_get_rows_in_both_tables(self) -> None:
        self.copy_model("gemma4_e4b")
        self.train('model.add_tokens=["odd", "No", "Is"]', "model.lora.rank=2")
        self.assert_exports_have_its_loss()
        config = read_json(self.folder / "out/model/config.json")
        self.assertEqual([config["vocab_size"], config["vocab_size_per_layer_input"]], [263, 263])
        table = all_tensors(self.folder / "out/model")[PER_LAYER_TABLE]
        self.assertFalse(np.array_equal(table[261], table[262]))

    def test_an_adapter_can_save_either_table(self) -> None:
        before = read_tensors(self.copy_model("gemma4_e4b") / WEIGHTS)[PER_LAYER_TABLE]
        for module in ("embed_tokens_per_layer", "lm_head"):
            self.train(f"model.lora.modules_to_save=[{module}]", f"output_dir={module}")
            self.assert_exports_have_its_loss(module)
            after = all_tensors(self.folder / module / "model")[PER_LAYER_TABLE]
            self.assertEqual(np.array_equal(after, before), module == "lm_head")

    def test_what_would_change_the_result_is_refused_by_name(self) -> None:
        path = self.copy_model("gemma4_e4b") / "config.json"
        config = read_json(path)
        yarn = {"full_attention": {"rope_type": "yarn", "rope_theta": 10.0}}
        cases: list[tuple[dict[str, Any], str]] = [
            ({"use_bidirectional_attention": "all"}, '"use_bidirectional_attention" is "all"'),
            ({"hidden_activation": "silu"}, '"hidden_activation" is "silu"'),
            ({"rope_parameters": config["rope_parameters"] | yarn}, '"rope_type" is "yarn"'),
            ({"per_layer_config": {"1": {"skip": ["mlp"]}}}, '"skip" is'),
            ({"per_layer_config": {"1": {"head_dim": 16}}}, "all full_attention layers alike"),
            ({"per_layer_config": {"9": {}}}, "layers' indexes"),
            ({"num_kv_shared_layers": 2}, "no keys to share"),
            ({"vocab_size_per_layer_input": 200}, '"vocab_size_per_layer_input" is 200'),
            ({"enable_moe_block": True}, '"num_experts" is null'),
        ]
        for changes, words in cases:
            path.write_text(json.dumps(config))
            update_json(path, **changes)
            self.assertIn(words, self.train(command="plan", status=2))


if __name__ == "__main__":
    unittest.main()

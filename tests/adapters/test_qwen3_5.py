"""Qwen3.5 against what transformers and PEFT made of the same weights and batches."""

import unittest
from typing import Any

import numpy as np
from model_case import ADAPTER_WEIGHTS, GOLDEN, read_tensors, update_json, write_tensors
from test_experts import THREE_WORKERS, TOKENS, WEIGHTS, ExpertsCase, on, read_json, shapes_in

DENSE, SPARSE = "qwen3_5", "qwen3_5_moe_text"


class QwenTrainingTest(ExpertsCase):
    def test_it_follows_transformers_in_each_layout(self) -> None:
        for family, layout in (
            (DENSE, (*THREE_WORKERS, "tuning={sharding: weights, recompute: activations}")),
            (SPARSE, (*THREE_WORKERS, "tuning={sharding: gradients, recompute: blocks}")),
        ):
            with self.subTest(family, layout=layout):
                self.assert_follows(
                    read_json(GOLDEN / family / "expected.json"), on(family), *layout
                )

    def test_adapters_follow_peft_and_are_written_as_they_came(self) -> None:
        for family, key, settings in (
            (DENSE, "lora", ()),
            (DENSE, "qlora", ("model.quantize=nf4", "tuning.recompute=mlp")),
            (SPARSE, "lora", (*THREE_WORKERS, "tuning.sharding=weights")),
        ):
            folder = GOLDEN / family / "adapter"
            with self.subTest(family, key=key):
                want = read_json(folder / "expected.json")[key]
                self.assert_follows(want, on(family), f"model.adapter={folder}", *settings)
                self.assertAlmostEqual(
                    self.loss_of("out/adapter"), want["trained_loss"], delta=1e-5
                )
                self.assertEqual(
                    shapes_in(self.folder / "out/adapter" / ADAPTER_WEIGHTS),
                    shapes_in(folder / ADAPTER_WEIGHTS),
                )

    def test_the_balance_loss_follows_transformers(self) -> None:
        want = read_json(GOLDEN / SPARSE / "experts.json")
        weight = f"training.router_balance={want['router_balance']}"
        self.assert_follows(want["balanced"], on(SPARSE), weight)

    def test_packed_documents_learn_as_they_do_alone_wherever_they_start(self) -> None:
        # Two of a length share a row, so the second ones start on both sides of token 64.
        rng = np.random.default_rng(1)
        texts = ["".join(rng.choice(list("abcdefgh"), n // 2)) for n in range(2 * 56, 2 * 72)]
        self.write_records("pairs.jsonl", [{"prompt": t[0], "completion": t[1:]} for t in texts])
        results = []
        for rows, data in (
            (17, "sequence_length: 150"),
            (32, "sequence_length: 80, packing: false"),
        ):
            self.train_anew(
                on(DENSE),
                f"data={{train: pairs.jsonl, tokenizer: bytes, {data}}}",
                f"training={{steps: null, epochs: 1, global_batch_size: {rows}}}",
            )
            results.append([self.column(key) for key in ("tokens", "loss", "grad_norm")])
        np.testing.assert_allclose(results[0], results[1], rtol=2e-6)

    def test_it_resumes_on_fewer_workers(self) -> None:
        job = (on(SPARSE), "schedule.kind=constant", "tuning.sharding=weights")
        self.train(*job, "training.steps=6", "output_dir=whole")
        self.train(*job, "training.steps=3", *THREE_WORKERS)
        self.train(*job, "training.steps=6", "resources.workers=2")
        np.testing.assert_allclose(self.column("loss"), self.column("loss", "whole"), atol=1e-5)

    def test_fp8_and_compact_state_stay_near_fp32(self) -> None:
        for family, recompute in ((DENSE, "activations"), (SPARSE, "none")):
            job = (on(family), "data.sequence_length=32", "training.steps=6")
            self.train_anew(*job)
            exact = self.column("loss")
            narrow = ("training.precision=fp8", "optimizer.state=compact")
            self.train_anew(*job, *narrow, f"tuning.recompute={recompute}")
            np.testing.assert_allclose(self.column("loss"), exact, atol=0.1)


class QwenFilesTest(ExpertsCase):
    def test_an_export_has_the_tower_and_the_draft_model_as_they_were(self) -> None:
        model = self.copy_model(DENSE)
        draft = {"mtp.fc.weight": np.random.default_rng(1).normal(size=(32, 64))}
        write_tensors(model / WEIGHTS, read_tensors(model / WEIGHTS) | draft)
        (model / "video_preprocessor_config.json").write_text("{}")
        self.train("training={steps: 2, precision: bf16}", 'model.freeze=["*.A_log"]')
        self.lockstep("export", "out", "--to", "again")
        before = read_tensors(model / WEIGHTS)
        for export in (self.folder / "out/model", self.folder / "again"):
            after: dict[str, np.ndarray] = {}
            for path in export.glob("*.safetensors"):
                after |= read_tensors(path)
            self.assertEqual(after.keys(), before.keys())
            for name, values in before.items():
                self.assertEqual(after[name].shape, values.shape, name)
                if "language_model" not in name or name.endswith("A_log"):
                    self.assertEqual(after[name].tobytes(), values.tobytes(), name)
            self.assertTrue((export / "video_preprocessor_config.json").exists())

    def test_experts_that_came_one_by_one_are_exported_stacked(self) -> None:
        self.train(on(SPARSE), "training.steps=1", "optimizer.adamw.learning_rate=0")
        before = read_tensors(GOLDEN / SPARSE / WEIGHTS)
        after = read_tensors(self.folder / "out/model" / WEIGHTS)
        experts = "model.layers.1.mlp.experts"
        halves = [before[f"{experts}.7.{half}_proj.weight"] for half in ("gate", "up")]
        np.testing.assert_array_equal(after[f"{experts}.gate_up_proj"][7], np.concatenate(halves))
        np.testing.assert_array_equal(
            after[f"{experts}.down_proj"][7], before[f"{experts}.7.down_proj.weight"]
        )

    def test_what_was_saved_with_or_without_the_wrapper_loads_in_the_other(self) -> None:
        for family, file, old, new in (
            (DENSE, f"adapter/{ADAPTER_WEIGHTS}", "model.language_model.", "model."),
            (SPARSE, WEIGHTS, "model.", "model.language_model."),
        ):
            path = self.copy_model(family, family) / file
            tensors = read_tensors(path)
            write_tensors(path, {name.replace(old, new): tensors[name] for name in tensors})
            self.train_anew(
                f"model={{path: {family}, adapter: {family}/adapter}}", "training.steps=1"
            )
            want = read_json(GOLDEN / family / "adapter/expected.json")["lora"]["losses"][0]
            self.assertAlmostEqual(self.column("loss")[0], want, delta=1e-5)

    def test_an_adapter_on_the_shared_expert_alone_stays_there(self) -> None:
        targets = "model.lora.targets=[shared_expert.gate_proj, shared_expert.up_proj]"
        self.train(on(SPARSE), targets, "training.steps=2", f"data.validation={TOKENS}")
        loss = self.column("validation_loss")[-1]
        self.assertAlmostEqual(self.loss_of("out/adapter"), loss, delta=1e-5)

    def test_what_would_change_the_result_is_refused_by_name(self) -> None:
        cases: list[tuple[str, Any]] = [
            ("attn_output_gate", False),
            ("output_gate_type", "sigmoid"),
            ("hidden_act", "gelu"),
            ("layer_types", ["sliding_attention", "full_attention"]),
            ("layer_types", ["linear_attention"] * 2),
            ("linear_num_value_heads", 3),
            ("linear_key_head_dim", 512),
            ("linear_conv_kernel_dim", 9),
            ("mlp_only_layers", [0]),
            ("norm_topk_prob", False),
        ]
        for index, (key, value) in enumerate(cases):
            with self.subTest(key):
                update_json(self.copy_model(SPARSE, str(index)) / "config.json", **{key: value})
                self.assert_refused(f'"{key}" is', f"model.path={index}")


if __name__ == "__main__":
    unittest.main()

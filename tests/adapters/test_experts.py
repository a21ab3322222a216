"""Mixtures of experts against what transformers and PEFT made of the same weights and batches."""

import json
import shutil
import unittest
from pathlib import Path
from typing import Any

import numpy as np
from model_case import (
    ADAPTER_WEIGHTS,
    GOLDEN,
    PEFT,
    ModelCase,
    read_tensors,
    update_json,
    write_tensors,
)

FAMILIES = ("qwen3_moe", "mixtral", "gpt_oss")
ADAPTERS = ("qwen3_moe/adapter", "mixtral/adapter", "mixtral/lone_adapter", "gpt_oss/adapter")
TOKENS = str(GOLDEN / "tokens.bin")
WEIGHTS = "model.safetensors"
THREE_WORKERS = ("resources.workers=3", "training.micro_batch_size=1")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text())


def shapes_in(path: Path) -> dict[str, tuple[int, ...]]:
    return {name: values.shape for name, values in read_tensors(path).items()}


def on(model: str) -> str:
    return f"model.path={GOLDEN / model}"


class ExpertsCase(ModelCase):
    """The job is the one that tests/golden has PyTorch's figures for."""

    def setUp(self) -> None:
        super().setUp()
        job = {
            "model": {"path": "model"},
            "data": {"train": TOKENS, "sequence_length": 24, "shuffle": False},
            "training": {"steps": 20, "global_batch_size": 7, "precision": "fp32"},
            "optimizer": {"adamw": {"learning_rate": 2e-3, "weight_decay": 0.1}},
            "schedule": {"warmup_steps": 4},
            "resources": {"threads": 1},
            "output_dir": "out",
        }
        (self.folder / "job.yaml").write_text(json.dumps(job))

    def train_anew(self, *settings: str) -> str:
        shutil.rmtree(self.folder / "out", ignore_errors=True)
        return self.train(*settings)

    def loss_of(self, model: str, *flags: str) -> float:
        return float(self.evaluate(model, "--sequence-length=24", *flags, data=TOKENS)["loss"])

    def assert_follows(self, want: Any, *settings: str) -> None:
        self.train_anew(*settings)
        np.testing.assert_allclose(self.column("loss"), want["losses"], rtol=0, atol=1e-5)
        np.testing.assert_allclose(self.column("grad_norm"), want["grad_norms"], rtol=1e-4)
        self.assertAlmostEqual(self.loss_of("out/model"), want["trained_loss"], delta=1e-5)

    def assert_refused(self, words: str, *settings: str, status: int = 2) -> None:
        """The status is 1 for what only the weights show."""
        self.assertIn(words, self.train(*settings, status=status))


class ExpertTrainingTest(ExpertsCase):
    def test_each_family_follows_transformers_and_exports_the_tensors_it_came_with(self) -> None:
        for family in FAMILIES:
            want = read_json(GOLDEN / family / "expected.json")
            for layout in ((), (*THREE_WORKERS, "tuning={sharding: weights, recompute: blocks}")):
                with self.subTest(family, layout=layout):
                    self.assert_follows(want, on(family), *layout)
            self.assertEqual(
                shapes_in(self.folder / "out/model" / WEIGHTS), shapes_in(GOLDEN / family / WEIGHTS)
            )

    def test_the_balance_loss_is_that_of_each_sequence_alone(self) -> None:
        for family, layout in zip(
            FAMILIES, ((), THREE_WORKERS, ("training.micro_batch_size=3",)), strict=True
        ):
            want = read_json(GOLDEN / family / "experts.json")
            weight = f"training.router_balance={want['router_balance']}"
            with self.subTest(family):
                self.assert_follows(want["balanced"], on(family), weight, *layout)
                np.testing.assert_allclose(
                    self.column("router_balance_loss"), want["balanced"]["balance_losses"], 1e-5
                )

    def test_no_packing_or_split_changes_the_balance_loss_or_its_gradient(self) -> None:
        layouts = (
            ("data.sequence_length=256", "training.micro_batch_size=16"),
            ("data.sequence_length=208", *THREE_WORKERS),
            ("data={sequence_length: 240, packing: false}", "training.micro_batch_size=3"),
        )
        for family in FAMILIES:
            stored = read_json(GOLDEN / family / "experts.json")
            want = stored["balanced_chats"]
            for layout in layouts:
                with self.subTest(family, layout=layout):
                    self.train_anew(
                        on(family),
                        f"data.train={GOLDEN / 'chats.jsonl'}",
                        "data={tokenizer: bytes, chat_template: chatml}",
                        "training={steps: null, epochs: 1, global_batch_size: 16}",
                        f"training.router_balance={stored['router_balance']}",
                        *layout,
                    )
                    np.testing.assert_allclose(
                        [self.column(key) for key in ("loss", "router_balance_loss", "grad_norm")],
                        [[want[key]] for key in ("loss", "balance_loss", "grad_norm")],
                        rtol=1e-5,
                    )

    def test_frozen_gates_keep_their_bits_while_the_rest_follows_pytorch(self) -> None:
        want = read_json(GOLDEN / "qwen3_moe/experts.json")["freeze"]
        self.assert_follows(want, on("qwen3_moe"), f'model.freeze=["{want["glob"]}"]')
        before = read_tensors(GOLDEN / "qwen3_moe" / WEIGHTS)
        for name, values in read_tensors(self.folder / "out/model" / WEIGHTS).items():
            is_frozen = ".experts." in name and "gate_proj" in name
            self.assertEqual(np.array_equal(values, before[name]), is_frozen, name)

    def test_sharded_weights_resume_on_fewer_workers(self) -> None:
        job = (on("gpt_oss"), "schedule.kind=constant", "tuning.sharding=weights")
        self.train(*job, "output_dir=whole")
        self.train(*job, "training.steps=8", *THREE_WORKERS)
        self.train(*job, "resources.workers=2")
        self.assertEqual(self.column("workers"), [3] * 8 + [2] * 12)
        np.testing.assert_allclose(self.column("loss"), self.column("loss", "whole"), atol=1e-5)

    def test_compact_state_stays_near_fp32(self) -> None:
        self.train(on("qwen3_moe"), "training.precision=bf16", "optimizer.state=compact")
        want = read_json(GOLDEN / "qwen3_moe/expected.json")["losses"]
        np.testing.assert_allclose(self.column("loss"), want, atol=3e-2)

    def test_dpo_starts_at_its_reference_and_learns_alike_on_three_workers(self) -> None:
        job = (
            on("gpt_oss/mxfp4"),
            "model.lora.rank=2",
            f"data.train={GOLDEN / 'preference/texts.jsonl'}",
            "data={tokenizer: bytes, sequence_length: 48}",
            "training={objective: dpo, steps: 8, global_batch_size: 5, router_balance: 0.1}",
        )
        self.train(*job)
        self.train(*job, "resources.workers=3", "output_dir=three")
        losses = self.column("loss")
        self.assertAlmostEqual(losses[0], np.log(2), delta=1e-5)
        self.assertLess(min(losses), 0.6)
        np.testing.assert_allclose(self.column("loss", "three"), losses, atol=1e-4)

    def test_only_random_weights_get_the_balance_loss_by_default(self) -> None:
        for init, weight in (("random", 0.001), ("pretrained", 0)):
            self.train_anew(on("mixtral"), f"model.init={init}", "training.steps=1")
            job = read_json(self.folder / "out/model/lockstep/job.json")
            self.assertEqual(job["training"]["router_balance"], weight)
        self.train_anew(on("llama"), "training.steps=1")
        job = read_json(self.folder / "out/model/lockstep/job.json")
        self.assertNotIn("router_balance", job["training"])
        self.assert_refused("has no experts", on("llama"), "training.router_balance=0.01")
        self.assert_refused("training.router_balance", "router_aux_loss_coef=0.01")

    def test_fp8_says_that_experts_stay_in_bf16(self) -> None:
        job = ("training={precision: fp8, steps: 2}", "data.sequence_length=32")
        self.assertIn("still multiply in BF16", self.train(on("qwen3_moe"), *job))


class ExpertFilesTest(ExpertsCase):
    def test_fused_and_mxfp4_files_are_the_same_models(self) -> None:
        for name in ("mixtral/fused", "gpt_oss/mxfp4"):
            plain = (GOLDEN / name).parent
            with self.subTest(name):
                self.assertEqual(self.loss_of(str(GOLDEN / name)), self.loss_of(str(plain)))
                self.assert_follows(read_json(plain / "expected.json"), on(name))
                exported = self.folder / "out/model"
                self.assertEqual(shapes_in(exported / WEIGHTS), shapes_in(plain / WEIGHTS))
                self.assertNotIn("quantization_config", read_json(exported / "config.json"))
                # Four bits would not hold what its experts have learned.
                self.assertEqual(self.loss_of("out"), self.loss_of("out/model"))

    def test_frozen_mxfp4_experts_are_exported_exactly(self) -> None:
        self.train(on("gpt_oss/mxfp4"), 'model.freeze=["*_proj"]', "training.steps=2")
        before = read_tensors(GOLDEN / "gpt_oss" / WEIGHTS)
        for name, values in read_tensors(self.folder / "out/model" / WEIGHTS).items():
            self.assertEqual(np.array_equal(values, before[name]), name.endswith("_proj"), name)
        self.assertEqual(self.loss_of("out"), self.loss_of("out/model"))

    def test_experts_of_several_pieces_are_read_in_strips_and_written_back(self) -> None:
        """Each gate_up_proj has over 2^20 elements, so pieces end in the middle of rows."""
        model = self.copy_model("gpt_oss")
        update_json(
            model / "config.json",
            hidden_size=360,
            intermediate_size=1500,
            num_local_experts=2,
            num_hidden_layers=1,
            layer_types=["full_attention"],
        )
        job = ("training={steps: 1, global_batch_size: 1}", "optimizer.adamw.learning_rate=0")
        self.train(*job, "model.init=random", "output_dir=first")
        self.train(*job, "model.path=first/model", "tuning.sharding=weights", "resources.workers=2")
        self.assertEqual(
            (self.folder / "out/model" / WEIGHTS).read_bytes(),
            (self.folder / "first/model" / WEIGHTS).read_bytes(),
        )

    def test_the_exported_config_has_the_keys_of_transformers_4(self) -> None:
        self.train(on("qwen3_moe"), "training.steps=1")
        self.assertEqual(read_json(self.folder / "out/model/config.json")["num_experts"], 16)
        self.train_anew(on("gpt_oss"), "training.steps=1")
        config = read_json(self.folder / "out/model/config.json")
        self.assertEqual(
            config["rope_scaling"] | {"rope_theta": config["rope_theta"]}, config["rope_parameters"]
        )

    def test_gpt_oss_has_yarn_unless_its_config_says_otherwise(self) -> None:
        config = self.copy_model("gpt_oss") / "config.json"
        yarn = {"factor": 32, "truncate": False, "original_max_position_embeddings": 4096}
        losses = []
        for rope in (None, {"rope_type": "yarn"} | yarn, {"rope_type": "default"}):
            update_json(config, rope_parameters=rope)
            losses.append(self.loss_of("model"))
        self.assertEqual(losses[0], losses[1])
        self.assertNotEqual(losses[0], losses[2])

    def test_what_would_change_the_result_is_refused_by_name(self) -> None:
        cases: list[tuple[str, dict[str, Any], str]] = [
            ("qwen3_moe", {"quantization_config": {"quant_method": "fp8"}}, '"fp8"'),
            ("qwen3_moe", {"quantization_config": {"quant_method": "mxfp4"}}, "gpt-oss's mxfp4"),
            ("qwen3_moe", {"shared_expert_intermediate_size": 8}, "no shared expert"),
            ("mixtral", {"router_jitter_noise": 0.1}, "router_jitter_noise"),
            ("mixtral/fused", {"intermediate_size": 6}, "gate_up_proj has shape [10, 24, 32]"),
            ("gpt_oss", {"experts_per_token": 4}, '"experts_per_token" is 4'),
            ("gpt_oss", {"quantization_config": {"quant_method": "mxfp4"}}, "is not in MXFP4"),
            ("gpt_oss/mxfp4", {"intermediate_size": 48}, "multiples of 32"),
            ("gpt_oss/mxfp4", {"num_local_experts": 5}, "has shape"),
        ]
        for index, (model, changes, words) in enumerate(cases):
            with self.subTest(words):
                update_json(self.copy_model(model, str(index)) / "config.json", **changes)
                in_weights = "has shape" in words or "not in MXFP4" in words
                self.assert_refused(words, f"model.path={index}", status=1 if in_weights else 2)

    def test_sample_decodes_from_its_cache_as_from_the_whole_text(self) -> None:
        self.copy_model("gpt_oss/mxfp4")
        self.write_records("text.jsonl", [{"text": "the quick brown fox jumps " * 40}])
        self.train(
            "data.train=text.jsonl", "training.steps=40", "optimizer.adamw.learning_rate=2e-2"
        )

        def sample(prompt: str, tokens: int) -> str:
            flags = (f"--prompt={prompt}", "--temperature=0", f"--max-tokens={tokens}")
            return self.lockstep("sample", "out/model", *flags).stdout

        self.assertEqual(sample("the q", 20), "the quick brown fox jumps\n")
        self.assertEqual(sample("the quick brown fox", 6), "the quick brown fox jumps\n")


class ExpertAdaptersTest(ExpertsCase):
    def adapted(self) -> set[str]:
        """The last words of the exported adapter's modules."""
        names = read_tensors(self.folder / "out/adapter" / ADAPTER_WEIGHTS)
        return {name.split(".")[-3] for name in names}

    def test_both_layouts_follow_peft_and_are_written_as_they_came(self) -> None:
        for index, name in enumerate(ADAPTERS):
            folder = GOLDEN / name
            want = read_json(folder / "expected.json")["lora"]
            base = "gpt_oss/mxfp4" if "gpt_oss" in name else folder.parent.name
            layout = (*THREE_WORKERS, "tuning.sharding=weights") if index % 2 else ()
            with self.subTest(name):
                self.assert_follows(want, on(base), f"model.adapter={folder}", *layout)
                for model in ("out/adapter", "out"):
                    self.assertAlmostEqual(self.loss_of(model), want["trained_loss"], delta=1e-5)
                written = shapes_in(self.folder / "out/adapter" / ADAPTER_WEIGHTS)
                self.assertEqual(
                    {
                        key.replace("block_sparse_moe.gate", "mlp.gate"): written[key]
                        for key in written
                    },
                    shapes_in(folder / ADAPTER_WEIGHTS),
                )

    def test_the_usual_targets_reach_the_experts_of_every_family(self) -> None:
        for family, words in (
            ("qwen3_moe", {"gate_proj", "up_proj", "down_proj"}),
            ("mixtral", {"w1", "w2", "w3"}),
            ("gpt_oss", {"base_layer", "experts"}),
        ):
            with self.subTest(family):
                self.train_anew(
                    on(family),
                    "model.lora={rank: 3, rslora: true, targets: [gate_proj, up_proj, down_proj]}",
                    f"data.validation={TOKENS}",
                    "training.steps=5",
                )
                self.assertEqual(self.adapted(), words)
                for model in ("out/adapter", "out/model"):
                    loss = self.column("validation_loss")[-1]
                    self.assertAlmostEqual(self.loss_of(model), loss, delta=1e-5)

    def test_all_linear_leaves_out_the_router(self) -> None:
        self.train(on("mixtral"), "model.lora={}", "training.steps=1")
        self.assertEqual(self.adapted(), {"q_proj", "k_proj", "v_proj", "o_proj", "w1", "w2", "w3"})

    def test_nf4_experts_are_exported_as_they_were_trained_on(self) -> None:
        config = self.copy_model("mixtral") / "config.json"
        job = ("model={quantize: nf4, lora: {rank: 2}}", "training.steps=4")
        self.assert_refused("multiples of 64", *job)
        update_json(config, hidden_size=64, intermediate_size=128, initializer_range=0.2)
        self.train("model.init=random", "training.steps=1", "output_dir=base")
        self.train(*job, "model.path=base/model", f"data.validation={TOKENS}")
        loss = self.column("validation_loss")[-1]
        for model in ("out/model", "out/adapter"):
            self.assertAlmostEqual(self.loss_of(model), loss, delta=1e-5)
        name = "model.layers.1.block_sparse_moe.experts.1.w2.weight"
        self.train_anew(*job, "model.path=base/model", "optimizer.adamw.learning_rate=0")
        blocks = read_tensors(self.folder / "out/model" / WEIGHTS)[name].reshape(-1, 64)
        self.assertLessEqual(max(len(set(block)) for block in blocks), 16)

    def test_what_other_programs_could_not_apply_is_refused(self) -> None:
        for family in FAMILIES:
            self.assert_refused("Name both", on(family), "model.lora.targets=[up_proj, down_proj]")
        self.assert_refused("beside down_proj", on("mixtral"), "model.lora.targets=[w1, w3]")
        self.assert_refused("train alike", on("mixtral"), "model.lora.targets=[experts.3.w2]")
        self.assert_refused("train alike", on("mixtral"), 'model.freeze=["*.experts.0.*"]')

    def test_an_adapter_is_refused_rather_than_applied_in_part(self) -> None:
        adapter = self.copy_model("qwen3_moe") / "adapter"
        config = read_json(adapter / "adapter_config.json")
        for key, value in (("rank_pattern", {"q_proj": 4}), ("alpha_pattern", {"gate_up_proj": 1})):
            update_json(adapter / "adapter_config.json", **config | {key: value})
            self.assert_refused(key, "model.adapter=model/adapter")
        update_json(adapter / "adapter_config.json", **config)
        tensors = read_tensors(adapter / ADAPTER_WEIGHTS)
        tensors[PEFT + "model.layers.0.mlp.experts.5.up_proj.lora_A.weight"] = np.zeros((2, 32))
        write_tensors(adapter / ADAPTER_WEIGHTS, tensors)
        self.assert_refused("no place for the tensor", "model.adapter=model/adapter", status=1)


if __name__ == "__main__":
    unittest.main()

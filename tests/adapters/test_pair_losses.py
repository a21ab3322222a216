"""DPO with an SFT term, ORPO and SimPO, against a plain PyTorch loop of their formulas."""

import json
import unittest
from typing import Any

import numpy as np
from model_case import GOLDEN, ModelCase

PAIRS = GOLDEN / "preference/texts.jsonl"
CASES = json.loads((GOLDEN / "preference/losses.json").read_text())
THREE_WORKERS = [
    "resources.workers=3",
    "training.micro_batch_size=1",
    "tuning={sharding: weights, recompute: mlp}",
]


class PairLossTest(ModelCase):
    def write_job(self, case: dict[str, Any]) -> None:
        model = GOLDEN / case["family"]
        data = {"train": str(PAIRS), "validation": str(PAIRS), "shuffle": False}
        job = {
            "model": {
                "path": str(model),
                "adapter": str(model / "adapter") if case["adapted"] else None,
            },
            "data": data | {"tokenizer": "bytes", "sequence_length": 48},
            "training": case["training"]
            | {"steps": 4, "global_batch_size": 5, "precision": "fp32"},
            "optimizer": {"adamw": {"learning_rate": 0.05, "epsilon": 1, "weight_decay": 0}},
            "schedule": {"kind": "constant"},
            "evaluation": {"at_start": False},
            "resources": {"threads": 1},
            "output_dir": "out",
        }
        (self.folder / "job.yaml").write_text(json.dumps(job))

    def assert_close(self, got: Any, want: Any, name: str) -> None:
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5, err_msg=name)

    def check(self, name: str) -> None:
        case = CASES[name]
        self.write_job(case)
        for output, layout in [("one", []), ("three", THREE_WORKERS)]:
            self.train(f"output_dir={output}", *layout)
            for key, want in case["steps"].items():
                self.assert_close(self.column(key, output), want, f"{output}: {key}")
            for key, want in case["validation"].items():
                self.assert_close(self.column(f"validation_{key}", output), [want], key)
        has_reference = (self.folder / "one/reference-gaps.bin").exists()
        self.assertEqual(has_reference, case["training"]["objective"] == "dpo")
        scored = self.evaluate("one", "--precision=fp32", data=str(PAIRS))
        for key, want in case["validation"].items():
            self.assert_close(scored[key], want, f"eval: {key}")

    def test_dpo_with_an_sft_term(self) -> None:
        self.check("dpo_sft")

    def test_orpo(self) -> None:
        self.check("orpo")

    def test_simpo(self) -> None:
        self.check("simpo")

    def test_orpo_on_experts_with_an_adapter(self) -> None:
        self.check("orpo_experts")

    def test_dpo_on_linear_attention_with_an_adapter(self) -> None:
        self.check("dpo_linear_attention")

    def test_a_weight_of_0_is_plain_dpo_and_any_other_is_another_job(self) -> None:
        self.write_job(CASES["dpo_sft"])
        self.train("training.dpo.sft_weight=null", "training.steps=2")
        self.assertIn("Resuming from step 2", self.train("training.dpo.sft_weight=0"))
        self.assertIn("training.dpo.sft_weight is unset", self.train(status=1))

    def test_each_objective_has_its_defaults_and_previews_pairs(self) -> None:
        self.write_job(CASES["orpo"] | {"training": {}})
        for objective, rate, keys in [
            ("orpo", "2e-05", {"beta": 0.1}),
            ("simpo", "1e-05", {"beta": 2, "gamma": 0.5}),
        ]:
            job = [f"training.objective={objective}", "optimizer=null", f"output_dir={objective}"]
            preview = self.train(*job, command="preview")
            for text in [f"learning rate is {rate},", "5 pairs", "rejected"]:
                self.assertIn(text, preview)
            self.train(*job, "training.steps=1")
            named = f"training.{objective}={json.dumps(keys)}"
            self.assertIn("Resuming from step 1", self.train(*job, "training.steps=2", named))

    def test_keys_that_cannot_apply_are_refused(self) -> None:
        self.write_job(CASES["simpo"])
        for setting, message in [
            ("training.orpo.beta=0.1", "training.orpo applies only with `objective: orpo`"),
            ("training.dpo.sft_weight=1", "training.dpo applies only with `objective: dpo`"),
            ("training.objective=orpo", "training.simpo applies only with `objective: simpo`"),
            ("training.simpo.beta=0", "training.simpo.beta is 0"),
            ("training.simpo.gamma=-1", "training.simpo.gamma is -1"),
            ("data.packing=false", "under simpo it changes no step"),
        ]:
            self.assertIn(message, self.train(setting, command="plan", status=2))


if __name__ == "__main__":
    unittest.main()

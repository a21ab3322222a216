"""What `lockstep plan` counts for a teacher, against figures worked out from its shape."""

import json
import unittest
from typing import Any

from model_case import ModelCase

WIDTH, MLP, LAYERS, VOCAB, LENGTH, BATCH = 8192, 28672, 80, 128256, 1024, 8
BLOCKS = LAYERS * WIDTH * (2 * WIDTH + 2 * 1024 + 3 * MLP)
TABLE = VOCAB * WIDTH
DISTILL = ("training.objective=distill", "training.distill.teacher.path=teacher")


class TeacherPlanTest(ModelCase):
    def setUp(self) -> None:
        super().setUp()
        (self.folder / "teacher").mkdir()
        config = {"model_type": "llama", "hidden_size": WIDTH, "intermediate_size": MLP}
        config |= {"num_hidden_layers": LAYERS, "vocab_size": VOCAB}
        config |= {"num_attention_heads": 64, "num_key_value_heads": 8}
        (self.folder / "teacher/config.json").write_text(json.dumps(config))

    def plan(self, *settings: str, status: int = 0) -> Any:
        settings = (
            "model={preset: llama3-8b, lora: {}}",
            f"data.sequence_length={LENGTH}",
            f"training={{precision: bf16, global_batch_size: {BATCH}}}",
            *settings,
        )
        flags = [f"--set={setting}" for setting in settings]
        result = self.lockstep("plan", "job.yaml", "--gpu=h100", "--json", *flags, status=status)
        return json.loads(result.stdout)

    def test_a_large_teacher_is_sharded(self) -> None:
        alone, taught = self.plan("resources.workers=8"), self.plan("resources.workers=8", *DISTILL)
        self.assertNotEqual(alone["sharding"], "SHARDING_WEIGHTS")
        self.assertEqual(taught["sharding"], "SHARDING_WEIGHTS")
        # Its shard, two whole blocks, and both tables.
        weights = 2 * (BLOCKS / 8 + 2 * BLOCKS / LAYERS + 2 * TABLE)
        self.assertAlmostEqual(taught["memory"]["teacher"] / weights, 1.02, delta=0.02)
        self.assertEqual(sum(taught["memory"].values()), taught["bytes_per_worker"])
        forward = BATCH * LENGTH * (2 * (BLOCKS + TABLE) + 2 * LAYERS * WIDTH * LENGTH)
        added = taught["flops_per_step"] - alone["flops_per_step"]
        self.assertAlmostEqual(added / forward, 1, delta=1e-3)
        self.assertGreater(taught["wire_bytes_per_step"], 2 * BLOCKS * 7 / 8)
        added = taught["estimated_step_seconds"] - alone["estimated_step_seconds"]
        self.assertGreater(added, forward / 8 / taught["assumed_flops"])

    def test_one_that_does_not_fit_is_offered_nf4(self) -> None:
        option = "training.distill.teacher.quantize=nf4"
        self.assertIn(option, self.plan(*DISTILL, status=1)["advice"])
        self.assertTrue(self.plan(*DISTILL, option)["fits"])


if __name__ == "__main__":
    unittest.main()

"""What the merged model keeps of an adapter, and adapters that are merged already."""

import shutil
import unittest

import numpy as np
from model_case import ADAPTER_WEIGHTS, PEFT, ModelCase, read_tensors


class MergingTest(ModelCase):
    def test_changes_under_half_a_last_place_are_kept(self) -> None:
        base = read_tensors(self.copy_model("llama") / "model.safetensors")
        for precision, rate, bits in (("bf16", 5e-5, 8), ("fp16", 6e-6, 11)):
            self.train(
                "model.lora={rank: 4, alpha: 8}",
                f"training={{precision: {precision}, loss_scale: {{initial: 64}}}}",
                f"optimizer.adamw.learning_rate={rate}",
                f"output_dir={precision}",
            )
            adapter = read_tensors(self.folder / precision / "adapter" / ADAPTER_WEIGHTS)
            merged = read_tensors(self.folder / precision / "model/model.safetensors")
            kept = learned = 0.0
            for name, weight in base.items():
                module = PEFT + name.removesuffix(".weight")
                if f"{module}.lora_A.weight" not in adapter:
                    continue
                change = 2 * adapter[f"{module}.lora_B.weight"] @ adapter[f"{module}.lora_A.weight"]
                last_place = np.maximum(2.0 ** (np.frexp(weight + change)[1] - bits), 2.0**-24)
                self.assertTrue((np.abs(merged[name] - weight - change) <= last_place * 1.01).all())
                # Rounding to the nearest would keep nothing of these.
                small = np.abs(change) < last_place / 4
                kept += ((merged[name] - weight) * change)[small].sum()
                learned += (change * change)[small].sum()
            self.assertAlmostEqual(kept / learned, 1, delta=0.15, msg=precision)
            self.assertEqual(
                self.evaluate(precision)["loss"], self.evaluate(f"{precision}/model")["loss"]
            )

    def test_an_adapter_is_not_applied_twice(self) -> None:
        base = self.copy_model("llama")
        self.train("model.lora={}", "output_dir=first")
        earlier = (self.folder / "first/adapter").resolve()
        (earlier.parent / "notes.txt").write_text("A file of the user's keeps the export.")
        self.train("model.lora={}", "output_dir=first", "training.steps=3")
        self.train("model.adapter=first/adapter", "output_dir=second")
        shutil.copytree(self.folder / "first/adapter", self.folder / "copy")
        for model, adapter in (
            ("first", "first/adapter"),
            ("first", "copy"),
            ("first", earlier),
            ("first", "second/adapter"),
            ("second", "first/adapter"),
        ):
            said = self.train(f"model.path={model}/model", f"model.adapter={adapter}", status=2)
            self.assertIn("applied twice", said)
            self.assertIn(f"base model, {base}", said)
        ran = self.lockstep("eval", "first/adapter", "chats.jsonl", "--base=first/model", status=1)
        self.assertIn("applied twice", ran.stderr)

        # One that was trained on the merged model belongs there.
        self.train("model={path: first/model, lora: {}}", "output_dir=stacked")
        self.train("model={path: first/model, adapter: stacked/adapter}")


if __name__ == "__main__":
    unittest.main()

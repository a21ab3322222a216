"""Distillation through the real programs, against PyTorch and TRL, and with edited teachers."""

import json
import shutil
import unittest
from pathlib import Path

import numpy as np
from model_case import (
    EMBEDDING,
    GOLDEN,
    HEAD,
    SPECIAL_TOKENS,
    ModelCase,
    read_tensors,
    update_json,
    write_tensors,
    write_tokenizer,
)

EXPECTED = json.loads((GOLDEN / "distillation/expected.json").read_text())
RECORDS = GOLDEN / "distillation/records.jsonl"
TEACHER = "training.distill.teacher"
SHARDED = ["resources.workers=3", "tuning.sharding=weights", "training.micro_batch_size=1"]


def pad_vocabulary(model: Path, rows: int) -> None:
    """The new rows' logits are far from negligible."""
    tensors = read_tensors(model / "model.safetensors")
    for name in {EMBEDDING, HEAD} & tensors.keys():
        padding = np.random.default_rng(1).normal(size=(rows, tensors[name].shape[1]))
        tensors[name] = np.concatenate([tensors[name], padding])
    write_tensors(model / "model.safetensors", tensors)
    update_json(model / "config.json", vocab_size=len(tensors[EMBEDDING]))


class GoldenCase(ModelCase):
    def distill(self, case: str, *settings: str, status: int = 0) -> str:
        golden = EXPECTED[case]
        distill = golden["keys"] | {"teacher": {"path": str(GOLDEN / golden["teacher"])}}
        job = {
            "model": {"path": str(GOLDEN / golden["student"])},
            "data": {"train": str(RECORDS), "tokenizer": "bytes", "sequence_length": 32}
            | {"packing": False, "shuffle": False},
            "training": {"objective": "distill", "distill": distill}
            | {"steps": 5, "global_batch_size": 7, "precision": "fp32"},
            "optimizer": {"adamw": {"learning_rate": 1e-3, "weight_decay": 0.1}},
            "schedule": {"kind": "constant"},
            "resources": {"threads": 1},
            "output_dir": "out",
        }
        (self.folder / "job.yaml").write_text(json.dumps(job))
        return self.train(*settings, status=status)

    def assert_follows(
        self, case: str, *settings: str, tolerance: float = 1e-5, ignoring: str = ""
    ) -> None:
        shutil.rmtree(self.folder / "out", ignore_errors=True)
        self.distill(case, *settings)
        for name, want in EXPECTED[case]["curves"].items():
            if name != ignoring:
                message = f"{case} {settings} {name}"
                np.testing.assert_allclose(self.column(name), want, tolerance, err_msg=message)


class FormulaTest(GoldenCase):
    def test_follows_pytorch_and_trl_on_one_worker_and_on_three(self) -> None:
        for case in ["mixed", "reverse", "long_rope", "experts", "trl_forward", "trl_reverse"]:
            self.assert_follows(case)
            self.assert_follows(case, *SHARDED)

    def test_a_quantized_teacher_is_sharded_too(self) -> None:
        adapted = [f"model.adapter={GOLDEN}/llama/adapter", f"{TEACHER}.quantize=nf4"]
        for layout in [[], SHARDED]:
            self.assert_follows("adapter_and_nf4", *adapted, *layout)
            self.assert_follows("sinks", f"{TEACHER}.path={GOLDEN}/gpt_oss/mxfp4", *layout)

    def test_narrow_types_stay_close(self) -> None:
        scale = "training.loss_scale.initial=256"
        self.assert_follows("mixed", "training.precision=fp16", scale, tolerance=1e-2)
        self.assert_follows("mixed", "training.precision=bf16", tolerance=3e-2)

    def test_padding_of_either_vocabulary_changes_nothing(self) -> None:
        for key, family in [(TEACHER, "granite"), ("model", "qwen2")]:
            shutil.copytree(GOLDEN / family, self.folder / family)
            pad_vocabulary(self.folder / family, 70)
            # The cross-entropy is over all of the student's own ids.
            ignoring = "cross_entropy" if key == "model" else ""
            self.assert_follows("reverse", f"{key}.path={family}", ignoring=ignoring)

    def test_logits_in_several_chunks_give_the_same_step(self) -> None:
        # So wide a vocabulary leaves room for 128 rows, and the teacher's for one fewer.
        for name, size in [("student", 2**18), ("teacher", 2**18 + 64)]:
            model = self.folder / name
            shutil.copytree(GOLDEN / "qwen3", model)
            pad_vocabulary(model, size - 261)
        update_json(self.folder / "teacher/config.json", rms_norm_eps=0.5)
        wide = ["model.path=student", f"{TEACHER}.path=teacher", "training.steps=1"]
        wide += [f"data={{train: {GOLDEN}/tokens.bin, packing: true}}", "model.lora.rank=2"]
        wide += ["training.global_batch_size=5", "export.merged=false"]
        for size in (1, 5):
            self.distill("mixed", *wide, f"training.micro_batch_size={size}", f"output_dir={size}")
        for name in ("loss", "grad_norm", "teacher_divergence"):
            np.testing.assert_allclose(self.column(name, "1"), self.column(name, "5"), 1e-5)

    def test_validation_is_the_same_loss(self) -> None:
        first_batch = f"data.validation=[{{path: {RECORDS}, max_records: 7}}]"
        self.distill("mixed", first_batch, "optimizer.adamw.learning_rate=0", *SHARDED)
        for name in ("loss", "teacher_divergence", "cross_entropy"):
            want = EXPECTED["mixed"]["curves"][name][0]
            np.testing.assert_allclose(self.column(f"validation_{name}"), [want], 1e-5)


class IdentityTest(GoldenCase):
    def test_resumes_with_a_moved_teacher_but_not_with_a_changed_one(self) -> None:
        self.distill("reverse", "output_dir=whole")
        self.distill("reverse", "training.steps=3")
        teacher = self.folder / "teacher"
        shutil.copytree(GOLDEN / "granite", teacher)
        moved = f"{TEACHER}.path=teacher"
        self.assertIn("Resuming from step 3", self.distill("reverse", moved))
        self.assertEqual(self.column("loss"), self.column("loss", "whole"))

        longer = [moved, "training.steps=6"]
        refusal = self.distill("reverse", *longer, f"{TEACHER}.quantize=nf4", status=1)
        self.assertIn(f"{TEACHER}.quantize", refusal)
        update_json(teacher / "config.json", logits_scaling=2)
        self.assertIn(f"{TEACHER}.logit_scale", self.distill("reverse", *longer, status=1))
        shutil.copy(GOLDEN / "granite/config.json", teacher)
        tensors = read_tensors(teacher / "model.safetensors")
        tensors[EMBEDDING][7, 7] += 1
        write_tensors(teacher / "model.safetensors", tensors)
        self.assertIn(f"{TEACHER}.weights_checksum", self.distill("reverse", *longer, status=1))


class RefusalTest(ModelCase):
    JOB = ("training.objective=distill", f"{TEACHER}.path=teacher")

    def setUp(self) -> None:
        super().setUp()
        self.model = self.copy_model("llama")
        self.teacher = self.copy_model("qwen3", "teacher")

    def assert_refused(
        self, *mentioning: str, settings: tuple[str, ...] = (), status: int = 1
    ) -> None:
        for command in ("run", "preview"):
            printed = self.train(*self.JOB, *settings, command=command, status=status)
            for text in mentioning:
                self.assertIn(text, printed)
        self.assertFalse((self.folder / "out/metrics.jsonl").exists())

    def test_another_end_of_text_and_template_are_no_obstacle(self) -> None:
        update_json(self.teacher / "tokenizer_config.json", eos_token="<|im_end|>")
        (self.teacher / "chat_template.jinja").unlink()
        self.assertIn("KL(teacher || student)", self.train(*self.JOB, command="preview"))
        self.train(*self.JOB)
        self.assertEqual(self.column("loss"), self.column("teacher_divergence"))

    def test_other_tokens(self) -> None:
        write_tokenizer(self.teacher, SPECIAL_TOKENS[::-1])
        self.assert_refused(TEACHER, 'id 256 is "<|im_end|>"', '"<|endoftext|>"')
        write_tokenizer(self.teacher, SPECIAL_TOKENS)
        self.assert_refused("id 260 is no token", settings=("model.add_tokens=[<new>]",))

    def test_the_same_tokens_merged_otherwise(self) -> None:
        for folder, merges in [(self.model, ["a b", "b c"]), (self.teacher, ["b c", "a b"])]:
            write_tokenizer(folder, SPECIAL_TOKENS[:1])
            tokenizer = json.loads((folder / "tokenizer.json").read_text())
            tokenizer["model"]["vocab"] |= {"<|endoftext|>": 256, "ab": 257, "bc": 258}
            tokenizer["model"]["merges"] = merges
            tokenizer["pre_tokenizer"]["use_regex"] = True
            (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        self.assert_refused(TEACHER, "into other tokens")

    def test_a_teacher_without_a_tokenizer_must_have_the_ids(self) -> None:
        (self.teacher / "tokenizer.json").unlink()
        update_json(self.teacher / "config.json", vocab_size=32000)
        self.assert_refused(TEACHER, "32000 entries")
        tensors = read_tensors(self.teacher / "model.safetensors")
        tensors[EMBEDDING] = tensors[EMBEDDING][:258]
        write_tensors(self.teacher / "model.safetensors", tensors)
        update_json(self.teacher / "config.json", vocab_size=258)
        self.assert_refused("token id 259", "258 entries")

    def test_too_few_positions(self) -> None:
        update_json(self.teacher / "config.json", max_position_embeddings=48)
        self.assert_refused("data.sequence_length is 64", "teacher has 48 positions", status=2)
        printed = self.train(*self.JOB, "data.sequence_length=null", command="preview")
        self.assertIn("48 tokens", printed)

    def test_keys(self) -> None:
        for setting, message in {
            "training.objective=next_token": "only with `objective: distill`",
            "training.distill=null": "one of `path` and `hub`",
            "training.distill.temperature=0": "training.distill.temperature is 0",
            "training.distill.weight=1.5": "training.distill.weight is 1.5",
            f"{TEACHER}.path=nowhere": f"{TEACHER}.path",
        }.items():
            self.assert_refused(message, settings=(setting,), status=2)


if __name__ == "__main__":
    unittest.main()

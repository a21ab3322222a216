"""Writes tests/golden/distillation: what a plain loop, and TRL's GKDTrainer, make of a teacher."""

import json
import random
import tempfile
from pathlib import Path
from typing import Any

import datasets
import peft_reference
import pytorch_reference as reference
import torch
from trl.experimental.gkd import GKDConfig, GKDTrainer
from write_preference_goldens import GOLDEN, byte_tokenizer

FOLDER = GOLDEN / "distillation"
STEPS, BATCH_SIZE, LEARNING_RATE = 5, 7, 1e-3
IGNORED = -100
REVERSE = {"divergence": "reverse_kl"}
# The student, the teacher, and the job's other keys under training.distill.
CASES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "mixed": ("llama", "gemma3_text", {"temperature": 2, "weight": 0.7}),
    "reverse": ("qwen2", "granite", REVERSE | {"temperature": 0.5}),
    "long_rope": ("gpt2", "phi3", {"temperature": 1.5}),
    "experts": ("qwen3_moe", "mixtral", REVERSE | {"weight": 0.5}),
    "sinks": ("phi3", "gpt_oss", {}),
    "adapter_and_nf4": ("llama", "qwen2", {"weight": 0.9}),
    "trl_forward": ("qwen3", "mistral", {}),
    "trl_reverse": ("qwen3", "mistral", REVERSE),
}

Example = dict[str, list[int]]
Curves = dict[str, list[float]]


def make_records() -> list[dict[str, str]]:
    """Some are short enough for the short factors of Phi-3's LongRoPE."""
    rng = random.Random(5)
    return [
        {
            "prompt": "".join(rng.choices("abc?", k=size // 2)),
            "completion": "".join(rng.choices("xyz", k=size - size // 2)),
        }
        for size in rng.choices([3, 6, 9, 15, 18, 22], k=STEPS * BATCH_SIZE)
    ]


def as_bytes(record: dict[str, str]) -> Example:
    prompt, completion = [*record["prompt"].encode()], [*record["completion"].encode(), 0]
    return {"input_ids": prompt + completion, "labels": [IGNORED] * len(prompt) + completion}


def train_plainly(student: Any, teacher: Any, examples: list[Example], keys: Any) -> Curves:
    temperature, weight = keys.get("temperature", 1), keys.get("weight", 1)
    optimizer = reference.make_optimizer(student, LEARNING_RATE)
    curves: Curves = {}
    for step in range(STEPS):
        batch = examples[step * BATCH_SIZE : (step + 1) * BATCH_SIZE]
        labels = torch.cat([torch.tensor(example["labels"][1:]) for example in batch])
        trained = labels != IGNORED
        logits, teacher_logits = (
            torch.cat([model(torch.tensor([e["input_ids"]])).logits[0, :-1] for e in batch])[
                trained
            ]
            for model in (student, teacher)
        )
        log_p = (logits / temperature).log_softmax(-1)
        log_q = (teacher_logits.detach() / temperature).log_softmax(-1)
        first, second = (log_p, log_q) if "divergence" in keys else (log_q, log_p)
        divergence = (first.exp() * (first - second)).sum(-1).mean()
        cross_entropy = torch.nn.functional.cross_entropy(logits, labels[trained])
        loss = weight * temperature**2 * divergence + (1 - weight) * cross_entropy
        loss.backward()
        figures = {
            "loss": loss,
            "grad_norm": torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0),
            "teacher_divergence": divergence,
            "cross_entropy": cross_entropy,
        }
        optimizer.step()
        optimizer.zero_grad()
        for name, value in figures.items():
            curves.setdefault(name, []).append(value.item())
    return curves


def pad(batch: list[Example]) -> dict[str, torch.Tensor]:
    def stacked(rows: list[list[int]], filler: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, rows)], True, filler)

    return {
        "input_ids": stacked([example["input_ids"] for example in batch], 0),
        "attention_mask": stacked([[1] * len(example["labels"]) for example in batch], 0),
        "labels": stacked([example["labels"] for example in batch], IGNORED),
    }


def train_with_trl(student: Any, teacher: Any, examples: list[Example], keys: Any) -> Curves:
    with tempfile.TemporaryDirectory() as scratch:
        config = GKDConfig(
            output_dir=scratch,
            lmbda=0,
            beta=1 if "divergence" in keys else 0,
            max_steps=STEPS,
            per_device_train_batch_size=BATCH_SIZE,
            train_sampling_strategy="sequential",
            learning_rate=LEARNING_RATE,
            lr_scheduler_type="constant",
            adam_beta2=0.95,
            weight_decay=0.1,
            bf16=False,
            use_cpu=True,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
        )
        trainer = GKDTrainer(
            student,
            teacher,
            config,
            data_collator=pad,
            train_dataset=datasets.Dataset.from_list(examples),
            processing_class=byte_tokenizer(),
        )
        trainer.train()
    steps = trainer.state.log_history[:STEPS]
    return {name: [float(step[name]) for step in steps] for name in ("loss", "grad_norm")}


def load_student(name: str, folder: Path) -> Any:
    if name == "adapter_and_nf4":
        return peft_reference.load_adapted(folder, folder / "adapter")
    return reference.load_model(folder)


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    records = make_records()
    (FOLDER / "records.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    expected = {}
    for name, (student, teacher, keys) in CASES.items():
        frozen = reference.load_model(GOLDEN / teacher)
        if name == "adapter_and_nf4":
            peft_reference.round_to_nf4(frozen)
        train = train_with_trl if name.startswith("trl") else train_plainly
        curves = train(
            load_student(name, GOLDEN / student), frozen, [*map(as_bytes, records)], keys
        )
        expected[name] = {"student": student, "teacher": teacher, "keys": keys, "curves": curves}
    (FOLDER / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()

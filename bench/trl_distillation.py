"""TRL's side of bench/distillation.py. It appends a line to a file after each step."""

import argparse
import json
from pathlib import Path
from typing import Any

import datasets
import numpy
import torch
import transformers
from trl.experimental.gkd import GKDConfig, GKDTrainer
from trl.trainer.distillation_trainer import _chunked_divergence_loss


class ChunkedTrainer(GKDTrainer):
    """With the loss of DistillationTrainer, which itself trains only on the student's samples."""

    def compute_loss(self, model: Any, inputs: Any, **_: Any) -> Any:
        teacher, ids = self.teacher_model, inputs["input_ids"]
        with torch.no_grad():
            theirs = teacher.base_model(ids).last_hidden_state[:, :-1]
        ours = model.base_model(ids).last_hidden_state[:, :-1]
        heads = model.lm_head.weight, teacher.lm_head.weight.detach()
        return _chunked_divergence_loss(ours, theirs, *heads, torch.ones_like(ids[:, 1:]), 0)[0]


class StepLog(transformers.TrainerCallback):
    def __init__(self, path: Path) -> None:
        self.path = path

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            with self.path.open("a") as lines:
                lines.write(json.dumps({"loss": logs["loss"]}) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path, help="Lockstep's, as JSON")
    parser.add_argument("--chunked", action="store_true")
    options = parser.parse_args()
    job = json.loads(options.job.read_text())
    training, output = job["training"], Path(job["output_dir"])
    torch.set_num_threads(job["resources"]["threads"])
    teacher_path = training["distill"]["teacher"]["path"]
    in_bf16 = training["precision"] == "bf16"
    load = transformers.AutoModelForCausalLM.from_pretrained
    length = job["data"]["sequence_length"]
    tokens = numpy.load(job["data"]["train"]).tolist()
    rows = [tokens[first : first + length + 1] for first in range(0, len(tokens) - 1, length)]
    config = GKDConfig(
        output_dir=output,
        lmbda=0,
        beta=0,
        max_steps=training["steps"],
        per_device_train_batch_size=training["global_batch_size"],
        train_sampling_strategy="sequential",
        learning_rate=job["optimizer"]["adamw"]["learning_rate"],
        lr_scheduler_type="constant",
        adam_beta2=0.95,
        gradient_checkpointing=False,
        bf16=in_bf16,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    )
    (ChunkedTrainer if options.chunked else GKDTrainer)(
        load(job["model"]["path"], dtype=torch.float32),
        load(teacher_path, dtype=torch.bfloat16 if in_bf16 else torch.float32),
        config,
        data_collator=transformers.default_data_collator,
        train_dataset=datasets.Dataset.from_dict(
            {"input_ids": rows, "labels": rows, "attention_mask": [[1] * len(row) for row in rows]}
        ),
        processing_class=transformers.AutoTokenizer.from_pretrained(teacher_path, pad_token="a"),
        callbacks=[StepLog(output / "metrics.jsonl")],
    ).train()


if __name__ == "__main__":
    main()

"""Loads Lockstep's exports of mixtures of experts in transformers and PEFT, and compares losses."""

import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import peft
import pytorch_reference as reference
import torch
from lockstep_cli import ROOT, Verdicts, run_job

GOLDEN = ROOT / "tests/golden"
MLP = ["gate_proj", "up_proj", "down_proj"]

# A model's folder, and the job's keys for it.
CASES: list[tuple[str, dict[str, Any]]] = [
    *((family, {}) for family in reference.WITH_EXPERTS),
    *((family, {"lora": {"rank": 3}}) for family in reference.WITH_EXPERTS),
    ("gpt_oss/mxfp4", {"lora": {"rank": 2, "targets": [*MLP, "router"], "rslora": True}}),
    ("gpt_oss", {"lora": {"targets": ["gate_up_proj"]}}),
    ("qwen3_moe", {"lora": {"rank": 4, "targets": [*MLP, "gate"], "rslora": True}}),
    ("qwen3_moe", {"lora": {"targets": ["experts.gate_up_proj", "experts.down_proj", "q_proj"]}}),
    ("mixtral/fused", {"lora": {"targets": ["1.mlp.experts.down_proj", "0.mlp.gate"]}}),
    ("mixtral", {"lora": {"targets": [f"1.mlp.experts.{word}" for word in MLP]}}),
    ("qwen3_moe", {"lora": {"targets": ["1.mlp.up_proj", "0.mlp.gate"]}}),
    ("qwen3_moe", {"adapter": GOLDEN / "qwen3_moe/adapter"}),
    ("mixtral", {"adapter": GOLDEN / "mixtral/lone_adapter"}),
]


def compare_exports(cases: list[tuple[str, dict[str, Any]]]) -> int:
    warnings.filterwarnings("error", message=".*missing adapter keys")
    verdicts = Verdicts()
    for name, keys in cases:
        with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
            data, output = Path(scratch) / "tokens.bin", Path(scratch) / "out"
            tokens = reference.write_tokens(data)
            length = reference.SEQUENCE_LENGTH
            job = {
                "model": {"path": GOLDEN / name} | keys,
                "data": {"train": data, "validation": data, "sequence_length": length},
                "training": {"steps": 10, "global_batch_size": 7, "precision": "fp32"},
                "optimizer": {"adamw": {"learning_rate": 5e-3}},
                "resources": {"threads": 1},
            }
            ours = run_job(job, output)[-1]["validation_loss"]
            models = {"model": reference.load_model(output / "model")}
            if keys:
                base = reference.load_model(GOLDEN / name.partition("/")[0])
                models["adapter"] = peft.PeftModel.from_pretrained(base, output / "adapter")
            for kind, model in models.items():
                theirs = reference.stream_loss(model, tokens, length).item()
                verdicts.check(f"{name} {keys}: the exported {kind}", abs(ours - theirs), 1e-5)
    return int(verdicts.failed)


if __name__ == "__main__":
    sys.exit(compare_exports(CASES))

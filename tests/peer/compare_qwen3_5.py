"""Trains each variant of Qwen3.5 beside transformers and PEFT, and loads its exports there."""

import shutil
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import peft
import pytorch_reference as reference
import torch
import transformers
from lockstep_cli import Verdicts, run_job

VARIANTS = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")
LENGTH = reference.SEQUENCE_LENGTH


def train(model: dict[str, Any], data: Path, output: Path) -> list[dict[str, Any]]:
    job = {
        "model": model,
        "data": {"train": data, "validation": data, "sequence_length": LENGTH, "shuffle": False},
        "training": {
            "steps": reference.STEPS,
            "global_batch_size": reference.BATCH_SIZE,
            "precision": "fp32",
        },
        "optimizer": {"adamw": {"learning_rate": reference.LEARNING_RATE, "weight_decay": 0.1}},
        "schedule": {"warmup_steps": reference.WARMUP_STEPS},
        "resources": {"threads": 1},
    }
    shutil.rmtree(output, ignore_errors=True)
    return run_job(job, output)


def compare(variant: str, folder: Path, verdicts: Verdicts) -> None:
    data, base, output = folder / "tokens.bin", folder / variant, folder / "out"
    tokens = reference.write_tokens(data)
    reference.write_model(variant, base)

    def adapted(adapter: Path) -> Any:
        return peft.PeftModel.from_pretrained(
            reference.load_model(base), adapter, is_trainable=True
        )

    def check(name: str, keys: dict[str, Any], peer: Any = None) -> None:
        metrics = train({"path": base} | keys, data, output)
        if peer is not None:
            pairs = zip(metrics, reference.train(peer, tokens).losses, strict=True)
            worst = max(abs(ours["loss"] - theirs) for ours, theirs in pairs)
            verdicts.check(f"{variant} {name}: losses", worst, 1e-5)
        exports = {"model": reference.load_model(output / "model")}
        if keys:
            exports["adapter"] = adapted(output / "adapter")
        for kind, model in exports.items():
            with torch.no_grad():
                loss = reference.stream_loss(model, tokens, LENGTH).item()
            gap = abs(metrics[-1]["validation_loss"] - loss)
            verdicts.check(f"{variant} {name}: the exported {kind}", gap, 1e-5)

    check("in full", {}, reference.load_model(base))
    saved = ["conv1d", "linear_attn.norm", "1.self_attn.q_proj"]
    check("with saved modules", {"lora": {"targets": ["in_proj_a"], "modules_to_save": saved}})
    check("with a new adapter", {"lora": {"rank": 3}})
    start = shutil.copytree(output / "adapter", folder / f"{variant}-adapter")
    check("from that adapter", {"adapter": start}, adapted(start))


def main() -> int:
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("error", message=".*missing adapter keys")
    verdicts = Verdicts()
    with tempfile.TemporaryDirectory() as folder:
        for variant in sys.argv[1:] or VARIANTS:
            compare(variant, Path(folder), verdicts)
    return int(verdicts.failed)


if __name__ == "__main__":
    sys.exit(main())

"""Trains a tiny model of each family in Lockstep and in PyTorch, and compares them."""

import json
import sys
import tempfile
from pathlib import Path

import pytorch_reference as reference
import torch
import transformers
from lockstep_cli import Verdicts, lockstep, run_job

AUTOCAST = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def compare(family: str, precision: str, folder: Path, verdicts: Verdicts) -> None:
    tokens = reference.write_tokens(folder / "tokens.bin")
    reference.write_model(family, folder / family)
    output = folder / f"{family}-{precision}"
    job = {
        "model": {"path": folder / family},
        "data": {
            "train": [folder / "tokens.bin"],
            "sequence_length": reference.SEQUENCE_LENGTH,
            "shuffle": False,
        },
        "training": {
            "steps": reference.STEPS,
            "global_batch_size": reference.BATCH_SIZE,
            "precision": precision,
        },
        "optimizer": {"adamw": {"learning_rate": reference.LEARNING_RATE}},
        "schedule": {"warmup_steps": reference.WARMUP_STEPS},
        "resources": {"workers": 2},
    }
    metrics = run_job(job, output)
    model = reference.load_model(folder / family)
    curve = reference.train(model, tokens, AUTOCAST[precision])
    name = f"{family} {precision}"
    exact = precision == "fp32"
    losses = [abs(m["loss"] - loss) for m, loss in zip(metrics, curve.losses, strict=True)]
    # Rounding sends a few tokens to other experts.
    rounded = 5e-2 if family in reference.WITH_EXPERTS else 2e-2
    verdicts.check(f"{name} loss", max(losses), 1e-4 if exact else rounded)

    exported = reference.load_model(output / "model")
    ours = json.loads(lockstep("eval", output / "model", folder / "tokens.bin", "--json"))["loss"]
    with torch.no_grad():
        theirs = reference.stream_loss(exported, tokens, reference.SEQUENCE_LENGTH).item()
        verdicts.check(f"{name} export's loss in transformers", abs(ours - theirs), 1e-4)
        if exact:
            norms = zip(metrics, curve.grad_norms, strict=True)
            worst = max(abs(m["grad_norm"] / norm - 1) for m, norm in norms)
            verdicts.check(f"{name} gradient norm, relative", worst, 1e-3)
            prompt = tokens[None, : reference.SEQUENCE_LENGTH]
            gap = (exported(prompt).logits - model(prompt).logits).abs().max().item()
            verdicts.check(f"{name} export's logits", gap, 1e-3)


def main() -> int:
    transformers.logging.disable_progress_bar()
    verdicts = Verdicts()
    with tempfile.TemporaryDirectory() as folder:
        for family in reference.FAMILIES:
            for precision in AUTOCAST:
                compare(family, precision, Path(folder), verdicts)
    return int(verdicts.failed)


if __name__ == "__main__":
    sys.exit(main())

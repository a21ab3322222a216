"""Adds to tests/golden: an adapter for each model, and what PEFT makes of it."""

import json
from pathlib import Path
from typing import Any

import peft_reference
import pytorch_reference as reference
import torch

GOLDEN = Path(__file__).resolve().parent.parent / "golden"


def outcome(model: Any, tokens: torch.Tensor) -> dict[str, object]:
    curve = reference.train(model, tokens)
    with torch.no_grad():
        loss = reference.stream_loss(model, tokens, reference.SEQUENCE_LENGTH).item()
    return {"losses": curve.losses, "grad_norms": curve.grad_norms, "trained_loss": loss}


def main() -> None:
    tokens = reference.write_tokens(GOLDEN / "tokens.bin")
    for family in peft_reference.ADAPTERS:
        folder = GOLDEN / family
        peft_reference.write_adapter(family, folder, folder / "adapter")
        expected = {
            name: outcome(peft_reference.load_adapted(folder, folder / "adapter", nf4), tokens)
            for name, nf4 in [("lora", False), ("qlora", True)]
        }
        if family in peft_reference.FROZEN:
            expected["freeze"] = outcome(peft_reference.load_frozen(family, folder), tokens)
            expected["freeze"]["globs"] = peft_reference.FROZEN[family]
        (folder / "adapter/expected.json").write_text(json.dumps(expected) + "\n")
    (GOLDEN / "nf4.json").write_text(json.dumps(peft_reference.quantize_example()) + "\n")


if __name__ == "__main__":
    main()

"""PEFT loads the adapters that jobs with dropout and modules_to_save write, and has their loss."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import pytorch_reference as reference
import torch
from lockstep_cli import Verdicts, lockstep, run_job
from write_adapter_goldens import GOLDEN
from write_lora_option_goldens import FOLDER

TOKENS = GOLDEN / "tokens.bin"


def saving(*modules: str, **more: Any) -> dict[str, Any]:
    return {"lora": {"rank": 4, "dropout": 0.1, "modules_to_save": modules, **more}}


CASES: list[tuple[str, dict[str, Any]]] = [
    ("llama", saving()),
    ("llama", saving("embed_tokens", "norm", "k_proj")),
    ("llama", saving("layers.0.mlp", "down_proj")),
    ("gpt2", saving("lm_head", "c_attn", "wpe")),
    ("gemma3", saving("embed_tokens", "q_proj", "norm")),
    ("qwen2", saving("lm_head") | {"add_tokens": [f"<{i}>" for i in range(7)]}),
    ("mixtral", saving("gate", "lm_head")),
    ("gpt_oss", saving("router", "layers.1.self_attn")),
    ("qwen3", {"adapter": FOLDER / "untied"}),
]


def main() -> int:
    verdicts = Verdicts()
    tokens = reference.write_tokens(TOKENS)
    length = reference.SEQUENCE_LENGTH
    for family, keys in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            out = Path(scratch) / "out"
            job = {
                "model": {"path": GOLDEN / family} | keys,
                "data": {"train": TOKENS, "sequence_length": length, "tokenizer": "bytes"},
                "training": {"steps": 5, "precision": "fp32"},
                "optimizer": {"adamw": {"learning_rate": 1e-2}},
            }
            run_job(job, out)
            said = lockstep("eval", out / "model", TOKENS, "--json", f"--sequence-length={length}")
            base = reference.load_model(GOLDEN / family)
            if "add_tokens" in keys:
                base.resize_token_embeddings(256 + len(keys["add_tokens"]))
            adapted = peft.PeftModel.from_pretrained(base, out / "adapter")
            for name, model in (("PEFT", adapted), ("merged", reference.load_model(out / "model"))):
                with torch.no_grad():
                    loss = reference.stream_loss(model, tokens, length).item()
                difference = abs(loss - json.loads(said)["loss"])
                verdicts.check(f"{family} {keys}, {name}", difference, 1e-5)
    return int(verdicts.failed)


if __name__ == "__main__":
    sys.exit(main())

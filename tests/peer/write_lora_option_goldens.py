"""Adds to tests/golden/lora_options: what PEFT makes of dropout and of modules_to_save."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import peft
import peft_reference
import pytorch_reference as reference
import torch
import xxhash
from safetensors.torch import load_file, save_file
from write_adapter_goldens import GOLDEN, outcome

FOLDER = GOLDEN / "lora_options"
RATE, SEED = 0.25, 5
DROPOUT_FAMILIES = ("llama", "gpt2", "mistral")

# Between them: tables tied, untied by PEFT and never tied; a norm, part of a fused matrix and of
# its bias, a transposed matrix, a router, and a module with others and with sinks inside.
SAVED: dict[str, tuple[str, dict[str, Any]]] = {
    "tied": (
        "llama",
        {
            "modules_to_save": ["embed_tokens", "lm_head", "norm", "k_proj"],
            "ensure_weight_tying": True,
        },
    ),
    "untied": ("qwen3", {"modules_to_save": ["embed_tokens", "q_norm"]}),
    "transposed": ("gpt2", {"modules_to_save": ["h.0.mlp.c_fc", "ln_1"], "fan_in_fan_out": True}),
    "nf4": ("mistral", {"modules_to_save": ["lm_head", "v_proj", "layers.1.mlp.down_proj"]}),
    "router": ("mixtral", {"modules_to_save": ["gate"], "target_modules": ["q_proj"]}),
    "nested": (
        "gpt_oss",
        {"modules_to_save": ["layers.0.self_attn", "router"], "target_modules": ["o_proj"]},
    ),
}

# The modules that each of Lockstep's layers fuses, in their order.
LAYERS = {
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "attn.c_attn"],
    "attention_out": ["self_attn.o_proj", "attn.c_proj"],
    "mlp_in": ["mlp.gate_proj", "mlp.up_proj", "mlp.c_fc"],
    "mlp_out": ["mlp.down_proj", "mlp.c_proj"],
}


def mix(x: int) -> int:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x = (x % 2**64 ^ x % 2**64 >> shift) * factor % 2**64
    return x ^ x >> 31


def derive_seed(seed: int, label: int) -> int:
    return mix(mix(seed + 1) + label)


def hash_words(x: np.ndarray) -> np.ndarray:
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    return x ^ x >> 16


class LockstepDropout(torch.nn.Module):
    """Has the masks of kernels/dropout_mask.h. Each call in training is the next step's."""

    def __init__(self, layer: str, module: int) -> None:
        super().__init__()
        seed = xxhash.xxh3_64_intdigest(layer.encode()) + module
        self.key = hash_words(np.array([seed % 2**32], np.uint32))
        self.step = 0

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not torch.is_grad_enabled():
            return x
        self.step += 1
        sequences, length, width = x.shape
        seed = derive_seed(derive_seed(SEED, xxhash.xxh3_64_intdigest(b"dropout")), self.step)
        states = [mix(derive_seed(seed, i)) for i in range(sequences)]
        keys = [
            [mix(state + (t + 1) * 0x9E3779B97F4A7C15) % 2**32 for t in range(length)]
            for state in states
        ]
        pairs = np.arange(width // 2, dtype=np.uint32) * np.uint32(0x9E3779B9)
        drawn = hash_words((np.array(keys, np.uint32) ^ self.key)[..., None] + pairs)
        return x * torch.from_numpy(drawn.view(np.uint16) >= RATE * 65536) / (1 - RATE)


def with_dropout(family: str) -> Any:
    model = peft_reference.load_adapted(GOLDEN / family, GOLDEN / family / "adapter")
    for block in range(model.config.num_hidden_layers):
        for layer, names in LAYERS.items():
            adapted = [
                module
                for name in names
                for path, module in model.named_modules()
                if path.endswith(f".{block}.{name}") and hasattr(module, "lora_dropout")
            ]
            for i, module in enumerate(adapted):
                dropout = LockstepDropout(f"blocks.{block}.{layer}.weight", i)
                module.lora_dropout["default"] = dropout
    return model


def write_adapter(model_folder: Path, options: dict[str, Any], folder: Path) -> None:
    """All that trains is perturbed, so that a module that is not read shows."""
    torch.manual_seed(1)
    usual: dict[str, Any] = {"r": 2, "lora_alpha": 4, "target_modules": "all-linear"}
    config = peft.LoraConfig(task_type="CAUSAL_LM", **usual | options)
    model = peft.get_peft_model(reference.load_model(model_folder), config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn_like(parameter))
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()
    weights = folder / "adapter_model.safetensors"
    save_file({name: values.bfloat16() for name, values in load_file(weights).items()}, weights)
    path = folder / "adapter_config.json"
    stored = json.loads(path.read_text()) | {"base_model_name_or_path": model_folder.name}
    path.write_text(json.dumps(stored, indent=2) + "\n")


def main() -> None:
    tokens = reference.write_tokens(GOLDEN / "tokens.bin")
    expected = {family: outcome(with_dropout(family), tokens) for family in DROPOUT_FAMILIES}
    for name, (family, options) in SAVED.items():
        write_adapter(GOLDEN / family, options, FOLDER / name)
        model = peft_reference.load_adapted(GOLDEN / family, FOLDER / name, nf4=name == "nf4")
        expected[name] = outcome(model, tokens) | {"family": family}
    (FOLDER / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()

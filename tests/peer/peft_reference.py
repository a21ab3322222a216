"""The same loop under PEFT's adapters, on weights that bitsandbytes may have quantized."""

import fnmatch
import json
from pathlib import Path
from typing import Any

import peft
import pytorch_reference as reference
import torch
from bitsandbytes import functional as bitsandbytes
from transformers.pytorch_utils import Conv1D

# Between them: every layer, part of a fused one, an odd rank, rsLoRA and one block of two.
ADAPTERS: dict[str, dict[str, Any]] = {
    "gpt2": {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "fan_in_fan_out": True},
    "llama": {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"},
    "mistral": {"r": 8, "lora_alpha": 4, "target_modules": ["q_proj", "v_proj"]},
    "qwen2": {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "use_rslora": True},
    "qwen3": {"r": 2, "lora_alpha": 8, "target_modules": r".*\.1\..*(k|up|down)_proj"},
    "gemma3": {"r": 2, "lora_alpha": 4, "target_modules": r".*language_model.*_proj"},
    "granite": {"r": 2, "lora_alpha": 4, "target_modules": ["o_proj", "down_proj"]},
    "olmo2": {"r": 3, "lora_alpha": 4, "target_modules": "all-linear"},
    "phi3": {"r": 2, "lora_alpha": 4, "target_modules": "all-linear"},
    "qwen3_5": {"r": 2, "lora_alpha": 4, "target_modules": r".*language_model.*_proj(_.+)?"},
}

# Some of a fused matrix and of its bias, a norm, and all below the last block.
FROZEN = {
    "gpt2": ["transformer.w?e.*", "transformer.h.0.*", "*.ln_2.bias", "*.c_fc.weight"],
    "qwen2": ["model.embed_tokens.*", "*.k_proj.*", "*.0.mlp.gate_proj.*", "model.norm.*"],
}


def write_adapter(family: str, model_folder: Path, folder: Path) -> None:
    torch.manual_seed(len(family))
    config = peft.LoraConfig(task_type="CAUSAL_LM", **ADAPTERS[family])
    save_perturbed(peft.get_peft_model(reference.load_model(model_folder), config), folder)


def save_perturbed(model: Any, folder: Path) -> None:
    """B is perturbed, since PEFT's zeros would hide a mistake in the first step."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.add_(0.05 * torch.randn_like(parameter))
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()
    path = folder / "adapter_config.json"
    stored = json.loads(path.read_text()) | {"base_model_name_or_path": ".."}
    path.write_text(json.dumps(stored, indent=2) + "\n")


def round_to_nf4(model: Any) -> None:
    """Replaces each matrix of the blocks by what bitsandbytes' codes stand for."""
    for name, module in model.named_modules():
        if (
            name == "lm_head"
            or "vision" in name
            or "visual" in name
            or not isinstance(module, torch.nn.Linear | Conv1D)
        ):
            continue
        weight = module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
        codes, state = bitsandbytes.quantize_4bit(weight.contiguous(), quant_type="nf4")
        weight.copy_(bitsandbytes.dequantize_4bit(codes, state))


def load_adapted(model_folder: Path, adapter: Path, nf4: bool = False) -> Any:
    model = reference.load_model(model_folder)
    if nf4:
        round_to_nf4(model)
    return peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)


def load_frozen(family: str, model_folder: Path) -> Any:
    model = reference.load_model(model_folder)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = not any(fnmatch.fnmatch(name, glob) for glob in FROZEN[family])
    return model


def quantize_example() -> dict[str, Any]:
    """Blocks of several scales, one of zeros, and a short last one of an odd length."""
    torch.manual_seed(1)
    values = torch.randn(5 * 64 + 13) * torch.logspace(-4, 1, 5 * 64 + 13)
    values[64:128] = 0
    values = values.bfloat16().float()
    codes, state = bitsandbytes.quantize_4bit(values, quant_type="nf4")
    return {
        "values": values.tolist(),
        "codes": codes.flatten().tolist(),
        "scales": state.absmax.tolist(),
    }

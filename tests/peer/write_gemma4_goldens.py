"""Adds to tests/golden: each kind of Gemma 4, an adapter, and what PyTorch makes of them."""

import copy
import shutil
from pathlib import Path
from typing import Any

import peft
import peft_reference
import pytorch_reference as reference
import torch
import transformers
from write_expert_goldens import outcome, write_json
from write_training_goldens import GOLDEN, write_chats, write_expected

_LOCAL, _GLOBAL = "sliding_attention", "full_attention"
_TEXT = {
    "vocab_size": reference.VOCAB_SIZE,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 3,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
    "global_head_dim": 16,
    "max_position_embeddings": 256,
    "sliding_window": 7,
    "rms_norm_eps": 0.01,  # Large enough to show the scale of each norm's input.
    "final_logit_softcapping": 3.0,
    "rope_parameters": {
        _LOCAL: {"rope_type": "default", "rope_theta": 50.0},
        _GLOBAL: {"rope_type": "proportional", "rope_theta": 900.0, "partial_rotary_factor": 0.4},
    },
}
_PER_LAYER = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": reference.VOCAB_SIZE}
_KEYS_AS_VALUES = {
    "layer_types": [_LOCAL, _GLOBAL],
    "hidden_size_per_layer_input": 0,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "use_bidirectional_attention": "vision",
}
_TOWER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION = _TOWER | {
    "intermediate_size": 8,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "patch_size": 2,
    "position_embedding_size": 4,
}
_AUDIO = _TOWER | {"subsampling_conv_channels": [4, 2], "output_proj_dims": 8}

# The language model's keys, and the towers of its wrapper.
VARIANTS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    # Each lender has two borrowers, and the first layer lends nothing.
    "gemma4_e2b": (
        _PER_LAYER
        | {
            "layer_types": [_LOCAL, _LOCAL, _GLOBAL, _LOCAL, _GLOBAL, _LOCAL, _GLOBAL],
            "num_kv_shared_layers": 4,
            "use_double_wide_mlp": True,
        },
        {"vision_config": _VISION, "audio_config": _AUDIO},
    ),
    "gemma4_e4b": (
        _PER_LAYER
        | {
            "layer_types": [_LOCAL, _GLOBAL, _GLOBAL],
            "num_kv_shared_layers": 1,
            "num_key_value_heads": 2,
            "attention_bias": True,
        },
        {},
    ),
    "gemma4_31b": (_KEYS_AS_VALUES, {}),
    "gemma4_a4b": (
        _KEYS_AS_VALUES
        | {
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 8,
        },
        {"vision_config": _VISION},
    ),
}


def write_model(variant: str, folder: Path) -> None:
    """Every parameter is perturbed, and so are the layers' scalars."""
    torch.manual_seed(4)
    own, towers = VARIANTS[variant]
    text = copy.deepcopy(_TEXT | own) | {"num_hidden_layers": len(own["layer_types"])}
    if towers:
        config = transformers.Gemma4Config(text_config=text, **copy.deepcopy(towers))
    else:
        config = transformers.Gemma4TextConfig(**text)
    model = reference.auto_class(config).from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.add_(0.15 * torch.randn_like(parameter))
            # With gains near 1, seven layers this narrow magnify FP32's rounding past 1e-5.
            if "k_norm" in name or "post_" in name:
                parameter.mul_(0.3)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.1)
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "generation_config.json").unlink()


def write_adapter(variant: str, folder: Path) -> None:
    """On every linear layer of the language model."""
    model = reference.load_model(folder.parent)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=2,
        lora_alpha=5,
        target_modules=r"(?!.*(vision|audio)).*(proj|projection|input_gate)",
    )
    if "num_experts" in VARIANTS[variant][0]:
        config.target_parameters = ["experts.gate_up_proj", "experts.down_proj"]
    peft_reference.save_perturbed(peft.get_peft_model(model, config), folder)


def main() -> None:
    tokens = reference.write_tokens(GOLDEN / "tokens.bin")
    chats = write_chats(GOLDEN / "chats.jsonl")
    for variant in VARIANTS:
        folder = GOLDEN / variant
        shutil.rmtree(folder, ignore_errors=True)
        write_model(variant, folder)
        write_expected(folder, tokens, chats)
        write_adapter(variant, folder / "adapter")
        adapted = peft_reference.load_adapted(folder, folder / "adapter")
        write_json(folder / "adapter/expected.json", {"lora": outcome(adapted, tokens)})


if __name__ == "__main__":
    main()

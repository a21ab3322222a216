"""Tiny models of each family, and the plain PyTorch loop that Lockstep must follow."""

import copy
import math
import random
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.integrations.mxfp4 import FP4_VALUES, convert_moe_packed_tensors

VOCAB_SIZE = 261
SEQUENCE_LENGTH = 24
BATCH_SIZE = 7
STEPS = 20
WARMUP_STEPS = 4
LEARNING_RATE = 2e-3

_LLAMA_LIKE = {
    "hidden_size": 32,
    "intermediate_size": 44,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}

_GEMMA = _LLAMA_LIKE | {
    "head_dim": 12,
    "query_pre_attn_scalar": 20,
    "sliding_window": 7,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 8.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
    },
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 100.0,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
    "beta_fast": 4.0,
}
_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 4,
    "patch_size": 2,
}
_QWEN3_5 = _LLAMA_LIKE | {
    "intermediate_size": 48,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
    # The norm of so small a head would magnify rounding, where its result is near 0.
    "rms_norm_eps": 1e-3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 1, 0]},
}
_QWEN3_5_MOE = _QWEN3_5 | {
    "linear_conv_kernel_dim": 3,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 16,
    "num_experts": 10,
    "num_experts_per_tok": 2,
}
_QWEN3_5_VISION = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 2,
    "out_hidden_size": 32,
    "num_position_embeddings": 4,
    "patch_size": 2,
}

# Between them they use every option that the model has.
FAMILIES: dict[str, dict[str, Any]] = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256}
    | dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
    "llama": _LLAMA_LIKE
    | {
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "pad_token_id": 3,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 4.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "mistral": _LLAMA_LIKE | {"sliding_window": 9, "num_key_value_heads": 1},
    "qwen2": _LLAMA_LIKE
    | {
        "use_sliding_window": True,
        "sliding_window": 5,
        "max_window_layers": 1,
        "rope_parameters": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 2.0},
    },
    "qwen3": _LLAMA_LIKE | {"head_dim": 12, "tie_word_embeddings": True},
    "gemma3": {"text_config": _GEMMA, "vision_config": _VISION, "mm_tokens_per_image": 1},
    "gemma3_text": _GEMMA | {"num_key_value_heads": 1, "tie_word_embeddings": False},
    "granite": _LLAMA_LIKE
    | {
        "embedding_multiplier": 3.0,
        "residual_multiplier": 0.4,
        "attention_multiplier": 0.15,
        "logits_scaling": 1.7,
        "mlp_bias": True,
        "tie_word_embeddings": True,
    },
    "mistral3": {
        "text_config": _LLAMA_LIKE
        | {
            "head_dim": 10,
            "sliding_window": None,
            "rope_parameters": _YARN | {"truncate": False, "mscale": 0.7, "mscale_all_dim": 1.3},
        },
        "vision_config": _VISION | {"head_dim": 4},
        "tie_word_embeddings": False,
    },
    "olmo2": _LLAMA_LIKE | {"attention_bias": True},
    "olmo3": _LLAMA_LIKE
    | {
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 7,
        "rope_parameters": {
            "full_attention": _YARN,
            "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        },
    },
    "phi3": _LLAMA_LIKE
    | {
        "pad_token_id": 5,
        "sliding_window": 11,
        "original_max_position_embeddings": 12,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 200.0,
            "partial_rotary_factor": 0.75,
            "short_factor": [1.0, 1.1, 1.3],
            "long_factor": [1.2, 2.5, 7.0],
        },
    },
    "smollm3": _LLAMA_LIKE
    | {
        "pad_token_id": None,
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 6,
    },
    "qwen3_moe": _LLAMA_LIKE
    | {
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "head_dim": 16,
        "intermediate_size": 48,
        "moe_intermediate_size": 16,
        "num_experts": 16,
        "num_experts_per_tok": 3,
        "norm_topk_prob": False,
    },
    "mixtral": _LLAMA_LIKE
    | {"intermediate_size": 12, "num_local_experts": 10, "num_experts_per_tok": 2},
    "gpt_oss": _LLAMA_LIKE
    | {
        "head_dim": 8,
        "sliding_window": 7,
        "intermediate_size": 32,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "rope_parameters": _YARN | {"truncate": False},
    },
    "qwen3_5": {
        "text_config": _QWEN3_5
        | {
            "num_hidden_layers": 3,
            "layer_types": ["linear_attention", "full_attention", "linear_attention"],
            "attention_bias": True,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 8,
            "tie_word_embeddings": True,
        },
        "vision_config": _QWEN3_5_VISION,
        "tie_word_embeddings": True,
    },
    "qwen3_5_moe_text": _QWEN3_5_MOE,
}
WITH_EXPERTS = ("qwen3_moe", "mixtral", "gpt_oss", "qwen3_5_moe_text")
# These differ from a family above only in being wrapped, or not, and have no goldens.
VARIANTS: dict[str, dict[str, Any]] = {
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe": {"text_config": _QWEN3_5_MOE, "vision_config": _QWEN3_5_VISION},
}


@dataclass
class Curve:
    losses: list[float] = field(default_factory=list)
    grad_norms: list[float] = field(default_factory=list)
    learning_rates: list[float] = field(default_factory=list)


def auto_class(config: Any) -> Any:
    if hasattr(config, "vision_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def shape_experts(mlp: Any) -> None:
    """Keeps tokens from expert 1. gpt-oss's also reach their clamps, and fit MXFP4 exactly."""
    if hasattr(mlp, "gate"):
        mlp.gate.weight[1] = mlp.gate.weight.mean(0)
        return
    mlp.router.bias[1] = -9
    mlp.experts.gate_up_proj_bias[:, [0, 3, 5]] = torch.tensor([7.0, 7.0, -7.0])
    for matrices in (mlp.experts.gate_up_proj, mlp.experts.down_proj):
        matrices.copy_(convert_moe_packed_tensors(*to_mxfp4(matrices)))


def to_mxfp4(matrices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The blocks and scales of [experts, inputs, outputs]."""
    blocks = matrices.float().transpose(1, 2).unflatten(2, (-1, 32))
    exponents = blocks.abs().amax(-1).div(6).log2().ceil()
    scaled = blocks / exponents.exp2()[..., None]
    codes = (scaled[..., None] - torch.tensor(FP4_VALUES)).abs().argmin(-1).to(torch.uint8)
    packed = codes[..., 0::2] | codes[..., 1::2] << 4
    return packed.contiguous(), (exponents + 127).to(torch.uint8).contiguous()


def write_model(family: str, folder: Path) -> None:
    """Every parameter is perturbed, so that no norm is 1 and no bias is 0."""
    torch.manual_seed(len(family))
    keys = copy.deepcopy((FAMILIES | VARIANTS)[family])
    keys.get("text_config", keys).update(vocab_size=VOCAB_SIZE, bos_token_id=0, eos_token_id=0)
    config = transformers.AutoConfig.for_model(family, **keys)
    model = auto_class(config).from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.15 * torch.randn_like(parameter))
        for module in model.modules():
            if hasattr(module, "experts"):
                shape_experts(module)
            if hasattr(module, "A_log"):
                module.A_log.sub_(4)  # Or the state would forget all within a token.
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "generation_config.json").unlink()


def load_model(folder: Path | str) -> Any:
    model, info = auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    problems = {kind: keys for kind, keys in info.items() if keys}
    if problems:
        raise ValueError(f"{folder} does not load cleanly: {problems}")
    return model


def write_tokens(path: Path) -> torch.Tensor:
    """An llm.c shard with something to learn: most tokens follow from the one before."""
    rng = random.Random(1)
    tokens = [3]
    while len(tokens) < STEPS * BATCH_SIZE * SEQUENCE_LENGTH + 1:
        follows = rng.random() < 0.8
        tokens.append((tokens[-1] * 5 + 3) % 32 if follows else rng.randrange(VOCAB_SIZE))
    header = struct.pack("<256i", 20240520, 1, len(tokens), *[0] * 253)
    path.write_bytes(header + struct.pack(f"<{len(tokens)}H", *tokens))
    return torch.tensor(tokens)


def stream_loss(model: Any, tokens: torch.Tensor, length: int) -> torch.Tensor:
    """The mean loss over `tokens`, which are whole sequences and one token more."""
    logits = model(tokens[:-1].view(-1, length)).logits
    return torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), tokens[1:])


def learning_rate_at(step: int) -> float:
    if step <= WARMUP_STEPS:
        return LEARNING_RATE * step / WARMUP_STEPS
    progress = (step - 1 - WARMUP_STEPS) / (STEPS - WARMUP_STEPS)
    return LEARNING_RATE * (1 + math.cos(math.pi * progress)) / 2


def make_optimizer(model: Any, learning_rate: float, fused: bool = False) -> Any:
    """AdamW with Lockstep's defaults."""
    groups: list[dict[str, Any]] = [{"params": [], "weight_decay": decay} for decay in (0.1, 0.0)]
    for name, parameter in model.named_parameters():
        is_vector = parameter.dim() < 2 or name.endswith(("bias", "conv1d.weight"))
        groups[is_vector]["params"].append(parameter)
    return torch.optim.AdamW(groups, lr=learning_rate, betas=(0.9, 0.95), eps=1e-8, fused=fused)


def train(
    model: Any,
    tokens: torch.Tensor,
    autocast: torch.dtype | None = None,
    penalty: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> Curve:
    """`penalty` gets a step's inputs. Its result is trained on, but left out of the losses."""
    optimizer = make_optimizer(model, LEARNING_RATE)
    scaler = torch.amp.GradScaler("cpu", enabled=autocast == torch.float16)
    curve = Curve()
    size = BATCH_SIZE * SEQUENCE_LENGTH
    for step in range(1, STEPS + 1):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate_at(step)
        batch = tokens[(step - 1) * size : step * size + 1]
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            loss = stream_loss(model, batch, SEQUENCE_LENGTH)
        inputs = batch[:-1].view(-1, SEQUENCE_LENGTH)
        scaler.scale(loss + penalty(inputs) if penalty else loss).backward()
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        curve.losses.append(loss.item())
        curve.grad_norms.append(norm.item())
        curve.learning_rates.append(learning_rate_at(step))
    return curve


def score_one_by_one(model: Any, examples: list[tuple[list[int], list[bool]]]) -> dict[str, float]:
    """The loss and gradient norm of (ids, is trained) examples, each run alone."""
    tokens = sum(sum(trained[1:]) for _, trained in examples)
    total = 0.0
    for ids, trained in examples:
        labels = torch.tensor([i if t else -100 for i, t in zip(ids, trained, strict=True)])
        logits = model(torch.tensor([ids])).logits[0]
        loss = torch.nn.functional.cross_entropy(logits[:-1], labels[1:], reduction="sum") / tokens
        loss.backward()
        total += loss.item()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), math.inf).item()
    model.zero_grad()
    return {"loss": total, "grad_norm": norm, "tokens": tokens}

"""Tiny models of each family, and the plain PyTorch loop that Lockstep must follow."""

import math
import random
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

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
}


@dataclass
class Curve:
    losses: list[float] = field(default_factory=list)
    grad_norms: list[float] = field(default_factory=list)
    learning_rates: list[float] = field(default_factory=list)


def write_model(family: str, folder: Path) -> None:
    """Every parameter is perturbed, so that no norm is 1 and no bias is 0."""
    torch.manual_seed(len(family))
    config = transformers.AutoConfig.for_model(
        family, vocab_size=VOCAB_SIZE, bos_token_id=0, eos_token_id=0, **FAMILIES[family]
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.15 * torch.randn_like(parameter))
    model.to(torch.bfloat16).save_pretrained(folder)
    (folder / "generation_config.json").unlink()


def load_model(folder: Path | str) -> Any:
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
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
    groups = [
        {"params": [p for p in model.parameters() if p.dim() >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.dim() < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=learning_rate, betas=(0.9, 0.95), eps=1e-8, fused=fused)


def train(model: Any, tokens: torch.Tensor, autocast: torch.dtype | None = None) -> Curve:
    optimizer = make_optimizer(model, LEARNING_RATE)
    scaler = torch.amp.GradScaler("cpu", enabled=autocast == torch.float16)
    curve = Curve()
    size = BATCH_SIZE * SEQUENCE_LENGTH
    for step in range(1, STEPS + 1):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate_at(step)
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            loss = stream_loss(model, tokens[(step - 1) * size : step * size + 1], SEQUENCE_LENGTH)
        scaler.scale(loss).backward()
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

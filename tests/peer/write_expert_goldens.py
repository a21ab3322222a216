"""Adds to tests/golden's mixtures of experts: other layouts, adapters and the balance loss."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import peft
import pytorch_reference as reference
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from write_training_goldens import GOLDEN, write_chats

BALANCE = 0.5

# All but the last are in the fused layout, which is the only one that PEFT writes.
ADAPTERS: dict[str, dict[str, Any]] = {
    "qwen3_moe/adapter": {"target_modules": "all-linear", "use_rslora": True},
    "gpt_oss/adapter": {
        "target_modules": ["q_proj", "v_proj"],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj", "router.weight"],
    },
    "qwen3_5_moe_text/adapter": {
        "target_modules": r".*(_proj(_.+)?|shared_expert_gate)",
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj", "mlp.gate.weight"],
    },
    "mixtral/lone_adapter": {
        "target_modules": [],
        "target_parameters": ["1.mlp.experts.gate_up_proj", "1.mlp.gate.weight"],
    },
    "mixtral/adapter": {"target_modules": ["q_proj", "w1", "w2", "w3"]},
}
BY_EXPERT = "mixtral/adapter"
RANK = 2
FROZEN = "*.experts.*.gate_proj.weight"


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    path.write_text(json.dumps(value, indent=indent) + "\n")


def write_mxfp4(source: Path, folder: Path) -> None:
    """The same model as gpt-oss is published."""
    folder.mkdir(exist_ok=True)
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        matrices = tensors.pop(name)
        packed = tensors[name + "_blocks"], tensors[name + "_scales"] = reference.to_mxfp4(matrices)
        assert torch.equal(convert_moe_packed_tensors(*packed), matrices)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    write_json(
        folder / "config.json", config | {"quantization_config": {"quant_method": "mxfp4"}}, 2
    )


def write_fused(source: Path, folder: Path) -> None:
    reference.load_model(source).bfloat16().save_pretrained(folder, save_original_format=False)
    (folder / "generation_config.json").unlink()


def write_adapter(name: str) -> None:
    torch.manual_seed(len(name))
    folder = GOLDEN / name
    shutil.rmtree(folder, ignore_errors=True)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=RANK, lora_alpha=5, **ADAPTERS[name])
    if name == BY_EXPERT:
        config.save_pretrained(folder)
        tensors = {}
        for key, matrix in load_file(folder.parent / "model.safetensors").items():
            module = "base_model.model." + key.removesuffix(".weight")
            if module.rpartition(".")[2] in config.target_modules:
                tensors[module + ".lora_A.weight"] = 0.1 * torch.randn(RANK, matrix.shape[1])
                tensors[module + ".lora_B.weight"] = 0.05 * torch.randn(matrix.shape[0], RANK)
        save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    else:
        model = peft.get_peft_model(reference.load_model(folder.parent), config)
        with torch.no_grad():
            for key, parameter in model.named_parameters():
                if "lora_B" in key:
                    parameter.add_(0.05 * torch.randn_like(parameter))
        model.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink()
    path = folder / "adapter_config.json"
    write_json(path, json.loads(path.read_text()) | {"base_model_name_or_path": ".."}, 2)


def load_adapted(name: str) -> Any:
    folder = GOLDEN / name
    base = reference.load_model(folder.parent)
    model = peft.PeftModel.from_pretrained(base, folder, is_trainable=True)
    for key, parameter in model.named_parameters():
        # PEFT joins gate's B and up's on a diagonal, and would train the zeros beside it too.
        if name == BY_EXPERT and "base_layer.lora_B" in key:
            parameter.register_hook(lambda gradient, own=parameter != 0: gradient * own)
    return model


def outcome(model: Any, tokens: torch.Tensor, **options: Any) -> dict[str, Any]:
    curve = reference.train(model, tokens, **options)
    with torch.no_grad():
        loss = reference.stream_loss(model, tokens, reference.SEQUENCE_LENGTH).item()
    return {"losses": curve.losses, "grad_norms": curve.grad_norms, "trained_loss": loss}


def balance_loss(model: Any, documents: Iterable[torch.Tensor]) -> torch.Tensor:
    losses = [model(ids[None], output_router_logits=True).aux_loss for ids in documents]
    return torch.stack(losses).mean()


def train_balanced(folder: Path, tokens: torch.Tensor) -> dict[str, Any]:
    model = reference.load_model(folder)
    losses = []

    def penalty(sequences: torch.Tensor) -> torch.Tensor:
        loss = balance_loss(model, sequences)
        losses.append(loss.item())
        return BALANCE * loss

    return outcome(model, tokens, penalty=penalty) | {"balance_losses": losses}


def score_balanced_chats(folder: Path, chats: list[tuple[list[int], list[bool]]]) -> dict[str, Any]:
    model = reference.load_model(folder)
    loss = balance_loss(model, [torch.tensor(ids) for ids, _ in chats])
    (BALANCE * loss).backward()
    return reference.score_one_by_one(model, chats) | {"balance_loss": loss.item()}


def count_idle_experts(folder: Path, tokens: torch.Tensor) -> int:
    """Those that get no token in the first step."""
    model = reference.load_model(folder)
    batch = tokens[: reference.BATCH_SIZE * reference.SEQUENCE_LENGTH]
    layers = model(batch.view(reference.BATCH_SIZE, -1), output_router_logits=True).router_logits
    picks = model.config.num_experts_per_tok
    return sum(logits.shape[1] - len(logits.topk(picks).indices.unique()) for logits in layers)


def train_with_frozen_gates(folder: Path, tokens: torch.Tensor) -> dict[str, Any]:
    """The gates are half of one parameter here, so each step puts them back."""
    model = reference.load_model(folder)
    width = model.config.moe_intermediate_size
    fused = [p for name, p in model.named_parameters() if name.endswith("gate_up_proj")]
    gates = [parameter.detach()[:, :width].clone() for parameter in fused]

    def restore(*_: Any) -> None:
        for parameter, gate in zip(fused, gates, strict=True):
            parameter.data[:, :width] = gate

    model.register_forward_pre_hook(restore)
    for parameter in fused:
        parameter.register_hook(lambda gradient: gradient.index_fill(1, torch.arange(width), 0))
    return outcome(model, tokens) | {"glob": FROZEN}


def main() -> None:
    tokens = reference.write_tokens(GOLDEN / "tokens.bin")
    chats = write_chats(GOLDEN / "chats.jsonl")
    write_mxfp4(GOLDEN / "gpt_oss", GOLDEN / "gpt_oss/mxfp4")
    write_fused(GOLDEN / "mixtral", GOLDEN / "mixtral/fused")
    for family in reference.WITH_EXPERTS:
        folder = GOLDEN / family
        assert count_idle_experts(folder, tokens) > 0, family
        expected = {
            "router_balance": BALANCE,
            "balanced": train_balanced(folder, tokens),
            "balanced_chats": score_balanced_chats(folder, chats),
        }
        if family == "qwen3_moe":
            expected["freeze"] = train_with_frozen_gates(folder, tokens)
        write_json(folder / "experts.json", expected)
    for name in ADAPTERS:
        write_adapter(name)
        write_json(GOLDEN / name / "expected.json", {"lora": outcome(load_adapted(name), tokens)})


if __name__ == "__main__":
    main()

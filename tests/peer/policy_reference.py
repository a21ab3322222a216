"""Takes a policy job's steps in PyTorch, a rollout at a time, for tests/golden/policy.json.

Usage: scripts/python.sh peer tests/peer/policy_reference.py
"""

import json

import torch
from lockstep_cli import ROOT
from seeded_rollouts import seeded_rollouts
from transformers import AutoModelForCausalLM

# One rollout leaves ranks with nothing, and 200 fill several parts.
COUNTS = [9, 1, 200, 45]
CLIP_LOW, CLIP_HIGH = 0.2, 0.28


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(ROOT / "tests/golden/llama", dtype=torch.float64)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, (0.9, 0.95), 1e-8, weight_decay=0)
    steps = []
    for step, count in enumerate(COUNTS, start=1):
        losses, clipped = [], []
        for rollout in seeded_rollouts(step, count):
            completion = torch.tensor(rollout["completion_ids"])
            ids = torch.tensor([rollout["prompt_ids"] + rollout["completion_ids"]])
            logits = model(ids).logits[0, -len(completion) - 1 : -1]
            logprobs = logits.log_softmax(-1)[torch.arange(len(completion)), completion]
            ratio = (logprobs - torch.tensor(rollout["logprobs"])).exp()
            advantage = torch.tensor(rollout["advantage"])
            bounded = ratio.clamp(1 - CLIP_LOW, 1 + CLIP_HIGH)
            losses.append(-torch.min(ratio * advantage, bounded * advantage))
            clipped.append(bounded * advantage < ratio * advantage)
        loss = torch.cat(losses).mean()
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        steps.append(
            {
                "rollouts": count,
                "tokens": sum(map(len, losses)),
                "loss": loss.item(),
                "grad_norm": norm.item(),
                "clipped_fraction": torch.cat(clipped).double().mean().item(),
            }
        )
    (ROOT / "tests/golden/policy.json").write_text(json.dumps(steps, indent=1) + "\n")


if __name__ == "__main__":
    main()

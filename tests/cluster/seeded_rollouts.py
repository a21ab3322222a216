"""Rollouts for the golden Llama, which tests and PyTorch's reference both train on."""

import random
from typing import Any

VOCABULARY = 261


def seeded_rollouts(seed: int, count: int) -> list[dict[str, Any]]:
    """Of up to 24 tokens. Their log-probabilities are near enough that only some ratios clip."""
    draw = random.Random(seed)
    rollouts = []
    for index in range(count):
        length = draw.randint(1, 14)
        advantages = [round(draw.uniform(-2, 2), 3) for _ in range(length)]
        rollouts.append(
            {
                "prompt_ids": [draw.randrange(VOCABULARY) for _ in range(draw.randint(1, 10))],
                "completion_ids": [draw.randrange(VOCABULARY) for _ in range(length)],
                "logprobs": [round(draw.uniform(-6.5, -5), 3) for _ in range(length)],
                "advantage": advantages if index % 2 else advantages[0],
            }
        )
    return rollouts

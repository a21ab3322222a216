"""Writes tests/golden: tiny models, their data, and what PyTorch makes of them.

Arguments name the families; the default is all of them.
"""

import dataclasses
import json
import random
import sys
from pathlib import Path

import pytorch_reference as reference
import torch

GOLDEN = Path(__file__).resolve().parent.parent / "golden"


def write_chats(path: Path) -> list[tuple[list[int], list[bool]]]:
    """Returns each chat in ChatML as bytes, and which of them the assistant wrote."""
    rng = random.Random(2)
    words = ["a", "be", "sea", "d\u00e9j\u00e0", "e", "\u4e2d"]
    lines, examples = [], []
    for _ in range(11):
        messages = [
            {"role": role, "content": " ".join(rng.choices(words, k=rng.randint(1, 5)))}
            for role in ["user", "assistant"] * rng.randint(1, 2)
        ]
        ids: list[int] = []
        trained: list[bool] = []
        for message in messages:
            for text, is_trained in [
                (f"<|im_start|>{message['role']}\n", False),
                (message["content"] + "<|im_end|>", message["role"] == "assistant"),
                ("\n", False),
            ]:
                ids += text.encode()
                trained += [is_trained] * len(text.encode())
        lines.append(json.dumps({"messages": messages}) + "\n")
        examples.append((ids, trained))
    path.write_text("".join(lines))
    return examples


def write_expected(
    folder: Path, tokens: torch.Tensor, chats: list[tuple[list[int], list[bool]]]
) -> None:
    model = reference.load_model(folder)
    expected: dict[str, object] = {"chats": reference.score_one_by_one(model, chats)}
    expected |= dataclasses.asdict(reference.train(model, tokens))
    prompt = tokens[None, : reference.SEQUENCE_LENGTH]
    with torch.no_grad():
        loss = reference.stream_loss(model, tokens, reference.SEQUENCE_LENGTH)
        expected["trained_loss"] = loss.item()
        expected["prompt"] = prompt[0].tolist()
        expected["trained_logits"] = [round(x, 6) for x in model(prompt).logits[0, -1].tolist()]
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def main() -> None:
    tokens = reference.write_tokens(GOLDEN / "tokens.bin")
    chats = write_chats(GOLDEN / "chats.jsonl")
    for family in sys.argv[1:] or reference.FAMILIES:
        reference.write_model(family, GOLDEN / family)
        write_expected(GOLDEN / family, tokens, chats)


if __name__ == "__main__":
    main()

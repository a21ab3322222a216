"""Compares a real model's loss in Lockstep and in transformers, on text and on packed chats."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub
import pytorch_reference as reference
import tokenizers
import torch
import transformers
from lockstep_cli import ROOT, Verdicts, lockstep, run_job

SEQUENCE_LENGTH = 256
WANTED_FILES = ["*.json", "*.safetensors", "*.jinja", "merges.txt"]


def compare_text(folder: Path, model: Any, text: str, scratch: Path, verdicts: Verdicts) -> None:
    (scratch / "text.txt").write_text(text)
    options = ["--json", "--sequence-length", str(SEQUENCE_LENGTH)]
    ours = json.loads(lockstep("eval", folder, scratch / "text.txt", *options))
    ids = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    ids.append(transformers.AutoTokenizer.from_pretrained(folder).eos_token_id)
    total = 0.0
    with torch.no_grad():
        for first in range(0, len(ids) - 1, SEQUENCE_LENGTH):
            window = torch.tensor(ids[first : first + SEQUENCE_LENGTH + 1])
            length = len(window) - 1
            total += reference.stream_loss(model, window, length).item() * length
    verdicts.check(f"text's {len(ids) - 1} tokens", abs(ours["tokens"] - (len(ids) - 1)), 0)
    verdicts.check(
        f"text's loss of {ours['loss']:.5f}", abs(ours["loss"] - total / (len(ids) - 1)), 1e-3
    )


def mark_assistant(tokenizer: Any, messages: list[dict[str, str]]) -> tuple[list[int], list[bool]]:
    """For templates in which a chat's start renders as a prefix of the whole."""

    def encode(count: int, prompt: bool) -> list[int]:
        text = tokenizer.apply_chat_template(
            messages[:count], tokenize=False, add_generation_prompt=prompt
        )
        return list(
            tokenizer(text if prompt else text.rstrip("\n"), add_special_tokens=False).input_ids
        )

    ids = encode(len(messages), prompt=False)
    trained = [False] * len(ids)
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            for i in range(len(encode(index, prompt=True)), len(encode(index + 1, prompt=False))):
                trained[i] = True
    return ids, trained


def compare_chats(folder: Path, model: Any, scratch: Path, verdicts: Verdicts) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    if not tokenizer.chat_template:
        print("skip packed chats: the model has no chat template")
        return
    path = ROOT / "tests/golden/chats.jsonl"
    chats = [json.loads(line)["messages"] for line in path.read_text().splitlines()]
    theirs = reference.score_one_by_one(model, [mark_assistant(tokenizer, chat) for chat in chats])
    job = {
        "model": {"path": folder},
        "data": {"train": [path], "sequence_length": SEQUENCE_LENGTH},
        "training": {
            "epochs": 1,
            "global_batch_size": 16,
            "micro_batch_size": 1,
            "precision": "fp32",
        },
        "resources": {"workers": 2},
    }
    [ours] = run_job(job, scratch / "chats")
    verdicts.check(f"chats' {theirs['tokens']} tokens", abs(ours["tokens"] - theirs["tokens"]), 0)
    verdicts.check(f"chats' loss of {ours['loss']:.5f}", abs(ours["loss"] - theirs["loss"]), 1e-4)
    verdicts.check(
        "chats' gradient norm, relative", abs(ours["grad_norm"] / theirs["grad_norm"] - 1), 1e-3
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hugging Face folder, or ORG/NAME")
    parser.add_argument("--text", type=Path, default=ROOT / "README.md", help="its start is scored")
    arguments = parser.parse_args()
    folder = Path(arguments.model).resolve()
    if not folder.is_dir():
        folder = Path(
            huggingface_hub.snapshot_download(arguments.model, allow_patterns=WANTED_FILES)
        )
    transformers.logging.disable_progress_bar()
    model = reference.load_model(folder)
    verdicts = Verdicts()
    with tempfile.TemporaryDirectory() as scratch:
        compare_text(folder, model, arguments.text.read_text()[:4000], Path(scratch), verdicts)
        compare_chats(folder, model, Path(scratch), verdicts)
    return int(verdicts.failed)


if __name__ == "__main__":
    sys.exit(main())

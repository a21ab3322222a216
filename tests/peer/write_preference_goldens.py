"""Writes tests/golden/preference: pairs, and what TRL's DPOTrainer makes of them."""

import json
import random
import tempfile
from pathlib import Path
from typing import Any

import datasets
import peft_reference
import pytorch_reference as reference
import transformers
import trl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers.convert_slow_tokenizer import bytes_to_unicode

GOLDEN = Path(__file__).resolve().parent.parent / "golden"
FOLDER = GOLDEN / "preference"
STEPS, PAIRS_A_STEP, LENGTH = 12, 5, 48
# TRL trains all that follows the prompt, so here nothing follows a turn's end.
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def byte_tokenizer() -> Any:
    spellings = bytes_to_unicode()
    tokenizer = Tokenizer(models.BPE({spellings[byte]: byte for byte in range(256)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        eos_token=spellings[0],
        pad_token=spellings[0],
        chat_template=TEMPLATE,
    )


def make_pairs(as_chats: bool) -> list[dict[str, Any]]:
    """Some are longer than a sequence, and are cut."""
    rng = random.Random(3)

    def turn(role: str, words: str, most: int) -> Any:
        text = " ".join(rng.choices(words.split(), k=rng.randint(1, most)))
        return [{"role": role, "content": text}] if as_chats else f" {text}"

    return [
        {
            "prompt": turn("user", "who what why", 4),
            "chosen": turn("assistant", "yes good déjà", 9),
            "rejected": turn("assistant", "no bad good", 5),
        }
        for _ in range(STEPS * PAIRS_A_STEP)
    ]


def train(model: Any, pairs: list[dict[str, Any]]) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as scratch:
        config = trl.DPOConfig(
            output_dir=scratch,
            max_steps=STEPS,
            per_device_train_batch_size=PAIRS_A_STEP,
            train_sampling_strategy="sequential",
            max_length=LENGTH,
            beta=0.2,
            learning_rate=reference.LEARNING_RATE,
            lr_scheduler_type="constant",
            adam_beta2=0.95,
            weight_decay=0.1,
            bf16=False,
            use_cpu=True,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
        )
        trainer = trl.DPOTrainer(
            model,
            args=config,
            train_dataset=datasets.Dataset.from_list(pairs),
            processing_class=byte_tokenizer(),
        )
        trainer.train()
    names = {
        "loss": "loss",
        "grad_norm": "grad_norm",
        "reward_margin": "rewards/margins",
        "reward_accuracy": "rewards/accuracies",
    }
    steps = trainer.state.log_history[:STEPS]
    return {ours: [float(step[theirs]) for step in steps] for ours, theirs in names.items()}


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / "template.jinja").write_text(TEMPLATE)
    models_by_kind = {
        "texts": reference.load_model(GOLDEN / "qwen3"),
        "chats": peft_reference.load_adapted(GOLDEN / "llama", GOLDEN / "llama/adapter"),
    }
    expected = {}
    for kind, model in models_by_kind.items():
        pairs = make_pairs(kind == "chats")
        (FOLDER / f"{kind}.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
        expected[kind] = train(model, pairs)
    (FOLDER / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()

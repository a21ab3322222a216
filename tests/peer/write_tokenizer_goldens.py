"""Writes tests/tokenizer/golden: a small tokenizer with each family's pipeline, and its ids."""

import json
import random
from pathlib import Path
from typing import Any

from tokenizer_texts import mixed_text, prose
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

GOLDEN = Path(__file__).parents[1] / "tokenizer/golden"
CORPUS = [prose(random.Random(seed), 40) for seed in range(400)]
LLAMA3_REGEX = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2_REGEX = LLAMA3_REGEX.replace("{1,3}", "")
QWEN3_5_REGEX = QWEN2_REGEX.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(
    r"[^\s\p{L}", r"[^\s\p{L}\p{M}"
)
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
O200K_REGEX = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+{CONTRACTION}"
    rf"|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*{CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
FIXED_TEXTS = [
    "",
    " ",
    "in 2023",
    "a  1",
    "x\n\n1",
    "I'M don't",
    "a\x04b",
    "e\u0301 Ā",
    " lockstep",
]

Merges = list[tuple[str, str]]


def train(splitter: pre_tokenizers.PreTokenizer, alphabet: list[str]) -> tuple[list[str], Merges]:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitter
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + 400, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return list(model["vocab"]), [(left, right) for left, right in model["merges"]]


def every_merge(tokens: list[str]) -> Merges:
    """Every way to make each token, as in files converted from SentencePiece or tiktoken."""
    known = set(tokens)
    halves = ((token[:i], token[i:]) for token in tokens for i in range(1, len(token)))
    return [pair for pair in halves if known.issuperset(pair)]


def build(tokens: list[str], merges: Merges, **options: Any) -> Tokenizer:
    return Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges, **options))


def byte_level(*steps: pre_tokenizers.PreTokenizer, use_regex: bool) -> pre_tokenizers.PreTokenizer:
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    return pre_tokenizers.Sequence([*steps, last]) if steps else last


def train_bytes() -> tuple[list[str], Merges]:
    # Trained across word boundaries, so that a boundary in the wrong place changes the ids.
    return train(byte_level(use_regex=False), pre_tokenizers.ByteLevel.alphabet())


def with_bytes(tokenizer: Tokenizer, splitter: pre_tokenizers.PreTokenizer) -> Tokenizer:
    tokenizer.pre_tokenizer = splitter
    tokenizer.post_processor = processors.ByteLevel()
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def split_by(regex: str) -> pre_tokenizers.PreTokenizer:
    return byte_level(pre_tokenizers.Split(Regex(regex), "isolated"), use_regex=False)


def bos_template(tokenizer: Tokenizer, bos: str) -> processors.PostProcessor:
    return processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
    )


def gpt2() -> Tokenizer:
    tokens, merges = train_bytes()
    tokenizer = with_bytes(build([*tokens, "<|endoftext|>"], merges), byte_level(use_regex=True))
    tokenizer.add_special_tokens([AddedToken("<|endoftext|>", normalized=True)])
    return tokenizer


def smollm2() -> Tokenizer:
    tokens, merges = train_bytes()
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokens.remove("Ą")  # The byte 0x04, which SmolLM2 lacks too.
    splitter = byte_level(pre_tokenizers.Digits(individual_digits=True), use_regex=True)
    tokenizer = with_bytes(build(specials + tokens, merges), splitter)
    tokenizer.add_special_tokens(specials)
    return tokenizer


def llama3() -> Tokenizer:
    tokens, _ = train_bytes()
    model = build([*tokens, "Ġlockstep"], every_merge(tokens), ignore_merges=True)
    tokenizer = with_bytes(model, split_by(LLAMA3_REGEX))
    tokenizer.add_special_tokens(["<|begin_of_text|>", "<|end_of_text|>", "<|eot_id|>"])
    tokenizer.post_processor = processors.Sequence(
        [processors.ByteLevel(), bos_template(tokenizer, "<|begin_of_text|>")]
    )
    return tokenizer


def qwen2(regex: str = QWEN2_REGEX) -> Tokenizer:
    tokenizer = with_bytes(build(*train_bytes()), split_by(regex))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    return tokenizer


def gpt_oss() -> Tokenizer:
    tokens, _ = train_bytes()
    model = build(tokens, every_merge(tokens), ignore_merges=True)
    tokenizer = with_bytes(model, split_by(O200K_REGEX))
    tokenizer.add_special_tokens(["<|return|>", "<|channel|>", "<|start|>", "<|end|>"])
    return tokenizer


def split_in_steps() -> Tokenizer:
    """Several patterns in turn, with classes, anchors and every behavior."""
    split = pre_tokenizers.Split
    steps = [
        split(Regex(r"\p{N}{1,3}"), "isolated"),
        split(Regex(r"[\u4e00-\u9fa5]+|\s+$"), "merged_with_next"),
        split("..", "merged_with_previous"),
        split(Regex(r"\x04|q?"), "removed"),
        split(Regex(r"[\p{P}\p{S}]|\d"), "contiguous"),
        split(Regex(r" ?[\p{Lu}\p{Lt}]*[\p{Ll}\p{Lo}\p{M}]+|\s+(?!\S)|\P{L}"), "isolated", True),
    ]
    return with_bytes(build(*train_bytes()), byte_level(*steps, use_regex=False))


def falcon() -> Tokenizer:
    steps = [
        pre_tokenizers.Punctuation("contiguous"),
        byte_level(use_regex=True),
        pre_tokenizers.Digits(),
        pre_tokenizers.Split(Regex("[0-9][0-9][0-9]"), "isolated"),
    ]
    return with_bytes(build(*train_bytes()), pre_tokenizers.Sequence(steps))


def dolma() -> Tokenizer:
    keeps_matches = pre_tokenizers.Split(Regex(LLAMA3_REGEX), "removed", invert=True)
    return with_bytes(build(*train_bytes()), byte_level(keeps_matches, use_regex=False))


def gemma() -> Tokenizer:
    tokenizer = sentencepiece()
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    tokenizer.add_tokens([AddedToken(run, normalized=False) for run in ("\n", "\n\n", "▁▁")])
    return tokenizer


def sentencepiece(*, merges_cross_spaces: bool = False, normalized: bool = False) -> Tokenizer:
    tokens, _ = train(pre_tokenizers.Metaspace(split=not merges_cross_spaces), [])
    tokens = [token for token in tokens if "\n" not in token]
    tokens += [run for run in ("▁▁", "▁▁▁▁") if run not in tokens]
    specials = ["<unk>", "<s>", "</s>"]
    tokenizer = build(
        specials + [f"<0x{byte:02X}>" for byte in range(256)] + tokens,
        every_merge(tokens),
        unk_token="<unk>",
        fuse_unk=True,
        byte_fallback=True,
    )
    tokenizer.add_special_tokens([AddedToken(token, normalized=normalized) for token in specials])
    tokenizer.post_processor = bos_template(tokenizer, "<s>")
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    )
    return tokenizer


def llama2(*, normalized: bool = False) -> Tokenizer:
    tokenizer = sentencepiece(normalized=normalized)
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    return tokenizer


def mistral(scheme: str = "first", *, merges_cross_spaces: bool = False) -> Tokenizer:
    tokenizer = sentencepiece(merges_cross_spaces=merges_cross_spaces)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    tokenizer.add_special_tokens(["[INST]", "[/INST]"])
    return tokenizer


def extended(tokenizer: Tokenizer) -> Tokenizer:
    """With the kinds of token that people add when they fine-tune."""
    tokenizer.add_tokens(
        [
            AddedToken("<l>", lstrip=True, normalized=False),
            AddedToken("<r>", rstrip=True, normalized=False),
            AddedToken("<l><r>x", normalized=False),
            AddedToken("[both]", lstrip=True, rstrip=True, normalized=True),
            AddedToken("the cafe\u0301 7", normalized=True),
        ]
    )
    return tokenizer


def write(name: str, tokenizer: Tokenizer) -> None:
    definition = json.loads(tokenizer.to_str())
    if name in ("gpt2", "llama2_old"):  # The older spelling of merges.
        definition["model"]["merges"] = [" ".join(pair) for pair in definition["model"]["merges"]]
    text = json.dumps(definition, ensure_ascii=False, separators=(",", ":"))
    reference = Tokenizer.from_str(text)
    added = [token["content"] for token in definition["added_tokens"]]
    rng = random.Random(name)
    cases = []
    for sample in [*FIXED_TEXTS, prose(rng, 60), *(mixed_text(rng, added) for _ in range(50))]:
        ids = reference.encode(sample).ids
        case = {"text": sample, "ids": ids}
        if (decoded := reference.decode(ids, skip_special_tokens=False)) != sample:
            case["decoded"] = decoded
        cases.append(json.dumps(case, ensure_ascii=False, separators=(",", ":")))
    folder = GOLDEN / name
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(text + "\n")
    (folder / "cases.json").write_text('{"cases":[\n' + ",\n".join(cases) + "\n]}\n")


def main() -> None:
    write("gpt2", gpt2())
    write("smollm2", smollm2())
    write("llama3", llama3())
    write("qwen2", qwen2())
    write("qwen2_extended", extended(qwen2()))
    write("qwen3_5", qwen2(QWEN3_5_REGEX))
    write("split_in_steps", split_in_steps())
    write("falcon", falcon())
    write("dolma", dolma())
    write("gpt_oss", gpt_oss())
    write("gemma", gemma())
    write("llama2", llama2())
    write("llama2_old", llama2(normalized=True))
    write("mistral", mistral())
    write("mistral_extended", extended(mistral("always", merges_cross_spaces=True)))


if __name__ == "__main__":
    main()

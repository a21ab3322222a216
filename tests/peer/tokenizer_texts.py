"""Seeded texts that lean on the places where tokenizers disagree."""

import random
from collections.abc import Sequence

WORDS = (
    "the of and to in is that for it with as was on be at by this had not are from or have an "
    "they which one you were all she there would their we him been has when who will more if "
    "token gradient window river morning number return while print self value index None The I "
    "café naïve über señor Ελλάδα привет слово мир हिन्दी مرحبا 한국어 中文 日本語 模型 训练 です"
)
FRAGMENTS = [
    *" \t\n\r\x00\x04\x0b\x1c\x7f\x85\xa0\xad\u180e\u2003\u2028\u200b\u3000\ufeff",
    *"'\".,:;!?()[]<>|/\\_-=+*#。，、▁ĀĠſK²½٣Ⅷ😀🇩🇪",
    *["  ", "    ", "\n\n", "\r\n", " \n ", "▁▁", "<0x41>", "👩\u200d👩\u200d👧", "❤\ufe0f"],
    *["'s", "'S", "'t", "'re", "'RE", "'Ve", "'m", "'ll", "'lL", "'d", "'ſ", "'r", "'l"],
    *["e\u0301", "\u0301", "\u0323\u0307", "\u0307\u0323", "\u212b", "\u0958", "=\u0338"],
    *["\u1100\u1161\u11a8", "\uac00\u11a7", "\u1161", "\u0344", "\u0b47\u0b3e", "\u1df8\u0323"],
]
BLOCKS = [
    (0x20, 0x7E),
    (0xA0, 0x24F),
    (0x300, 0x36F),
    (0x590, 0x109F),
    (0x1100, 0x11FF),
    (0x1AB0, 0x2BFF),
    (0x3040, 0x9FFF),
    (0xAC00, 0xD7A3),
    (0x1F300, 0x1FAFF),
    (0xE000, 0x323AF),
]


def prose(rng: random.Random, word_count: int) -> str:
    words = WORDS.split()
    separators = [" "] * 12 + [", ", ". ", ".\n\n", "'s ", "'ll ", ":\n    ", "(", ") ", "。"]
    return "".join(
        (rng.choice(words) if rng.random() < 0.93 else str(rng.randrange(3000)))
        + rng.choice(separators)
        for _ in range(word_count)
    )


def mixed_text(rng: random.Random, added_tokens: Sequence[str]) -> str:
    def part() -> str:
        kind = rng.random()
        if kind < 0.2:
            return prose(rng, 1)[: rng.randint(1, 12)]
        if kind < 0.65:
            return rng.choice(FRAGMENTS)
        if kind < 0.73:
            return rng.choice(" \n07a") * rng.randint(1, 9)
        if kind < 0.83 and added_tokens:
            token = rng.choice(added_tokens)
            return token if rng.random() < 0.8 else token[:-1]
        low, high = rng.choice(BLOCKS)
        return "".join(chr(rng.randint(low, high)) for _ in range(rng.randint(1, 3)))

    return "".join(part() for _ in range(rng.randint(1, 16)))

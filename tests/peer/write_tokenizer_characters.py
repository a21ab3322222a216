"""Writes data/tokenizer/character_runs.inc by asking `tokenizers` about every code point.

Its regex engine, its Digits step and its NFC each follow a different version of Unicode, and
the system's libraries follow others, so only a table of its answers gives its ids.
"""

from pathlib import Path

import tokenizers
from tokenizers import Regex, normalizers, pre_tokenizers

OUTPUT = Path(__file__).parents[2] / "data/tokenizer/character_runs.inc"
CHARACTERS = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]


def matching(pattern: str) -> set[str]:
    rest = normalizers.Replace(Regex(pattern), "").normalize_str("".join(CHARACTERS))
    return set(CHARACTERS) - set(rest)


def digits() -> set[str]:
    pieces = pre_tokenizers.Digits(individual_digits=True).pre_tokenize_str("x".join(CHARACTERS))
    return {piece for piece, _ in pieces if len(piece) == 1} - {"x"}


def unstable_under_nfc() -> set[str]:
    """The characters that NFC replaces, reorders, or joins to an earlier one."""
    characters = [c for c in CHARACTERS if not c.isascii()]

    def normalize(form: normalizers.Normalizer, template: str) -> list[str]:
        text: str = form.normalize_str("\n".join(template.format(c) for c in characters))
        return text.split("\n")

    composed = normalize(normalizers.NFC(), "{}")
    decomposed = normalize(normalizers.NFD(), "{}")
    # The marks of the highest and the lowest class swap unless a starter is between them.
    fenced = normalize(normalizers.NFD(), "\u0345{}\u0334")
    unstable = set()
    for c, nfc, nfd, probe in zip(characters, composed, decomposed, fenced, strict=True):
        if nfc != c or probe[0] != "\u0345":
            unstable.add(c)
        if nfc == c:
            unstable.update(nfd[1:])
    return unstable


def main() -> None:
    # In the order of the bits in characters.h.
    sets = [matching(r"\p{L}"), matching(r"\p{N}"), matching(r"\s"), digits(), unstable_under_nfc()]
    traits = [0] * 0x110000
    for bit, members in enumerate(sets):
        for character in members:
            traits[ord(character)] |= 1 << bit
    runs = [
        f"0x{code:05X}{bits:02X},"
        for code, bits in enumerate(traits)
        if code == 0 or bits != traits[code - 1]
    ]
    lines = [
        "// Written by tests/peer/write_tokenizer_characters.py from tokenizers "
        f"{tokenizers.__version__}.",
        "// Each entry is a run's first code point, then two digits of traits.",
        *(" ".join(runs[i : i + 7]) for i in range(0, len(runs), 7)),
    ]
    OUTPUT.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()

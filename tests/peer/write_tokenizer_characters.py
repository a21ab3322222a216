"""Writes data/tokenizer/*_runs.inc by asking `tokenizers` about every code point.

Its regex engine, its Digits step and its NFC each follow a different version of Unicode, and
the system's libraries follow others, so only a table of its answers gives its ids.
"""

import itertools
import unicodedata
from pathlib import Path

import tokenizers
from tokenizers import Regex, normalizers, pre_tokenizers

OUTPUT = Path(__file__).parents[2] / "data/tokenizer/character_runs.inc"
BANNER = (
    "// Written by tests/peer/write_tokenizer_characters.py from tokenizers "
    f"{tokenizers.__version__}."
)
CATEGORIES = "Lu Ll Lt Lm Lo Mn Mc Me Nd Nl No Pc Pd Ps Pe Pi Pf Po Sm Sc Sk So Cf"
CHARACTERS = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]


def matching(pattern: str) -> set[str]:
    rest = normalizers.Replace(Regex(pattern), "").normalize_str("".join(CHARACTERS))
    return set(CHARACTERS) - set(rest)


def isolated_by(step: pre_tokenizers.PreTokenizer) -> set[str]:
    pieces = step.pre_tokenize_str("x".join(CHARACTERS))
    return {piece for piece, _ in pieces if len(piece) == 1} - {"x"}


def digits() -> set[str]:
    return isolated_by(pre_tokenizers.Digits(individual_digits=True))


def write_class_runs() -> None:
    if unicodedata.unidata_version != "14.0.0":
        raise SystemExit("Use Python 3.11, whose Unicode is that of the oldest PCRE2 that we take.")
    newer = {c for c in CHARACTERS if unicodedata.category(c) == "Cn"}
    classes = {name: matching(rf"\p{{{name}}}") & newer for name in CATEGORIES.split()}
    classes |= {"Digits": digits(), "Punctuation": isolated_by(pre_tokenizers.Punctuation())}
    entries = []
    for name, members in classes.items():
        numbered = enumerate(sorted(map(ord, members)))
        for _, run in itertools.groupby(numbered, lambda pair: pair[1] - pair[0]):
            codes = [code for _, code in run]
            entries.append(f'{{"{name}", 0x{codes[0]:X}, 0x{codes[-1]:X}}},')
    lines = [
        BANNER,
        "// Each general category's characters after Unicode 14, and two steps' whole classes.",
        *(" ".join(entries[i : i + 3]) for i in range(0, len(entries), 3)),
    ]
    OUTPUT.with_name("class_runs.inc").write_text("\n".join(lines) + "\n")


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
    sets.append(matching(r"\p{M}"))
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
        BANNER,
        "// Each entry is a run's first code point, then two digits of traits.",
        *(" ".join(runs[i : i + 7]) for i in range(0, len(runs), 7)),
    ]
    OUTPUT.write_text("\n".join(lines) + "\n")
    write_class_runs()


if __name__ == "__main__":
    main()

"""Compares Lockstep's ids and decoded text with those of the `tokenizers` library."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from tokenizer_texts import mixed_text
from tokenizers import Tokenizer


def every_character() -> list[str]:
    """Each code point beside a letter, a digit, punctuation, a space and combining marks."""
    codes = [code for code in range(0x110000) if not 0xD800 <= code < 0xE000]
    # Planes 4 to 13 are empty and 15 and 16 are private, so a sample of them will do.
    codes = [code for code in codes if code < 0x40000 or code >> 12 == 0xE0 or code % 997 == 0]
    probe = "e{0} 1{0}0.{0} {0}'{0}\u0323a\u0301{0}\n"
    return [
        "".join(probe.format(chr(code)) for code in codes[i : i + 16])
        for i in range(0, len(codes), 16)
    ]


def compare(program: Path, folder: Path, texts: list[str], random_count: int, seed: int) -> bool:
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    reference.no_truncation()
    reference.no_padding()
    added = [token.content for _, token in sorted(reference.get_added_tokens_decoder().items())]
    rng = random.Random(seed)
    texts = texts + [mixed_text(rng, added) for _ in range(random_count)]
    request = b"".join(b"%d\n%b" % (len(data), data) for data in map(str.encode, texts))
    answer = subprocess.run([program, folder], input=request, stdout=subprocess.PIPE, check=True)
    lines = answer.stdout.decode().splitlines()
    tokens = failures = 0
    for text, id_line, hex_line in zip(texts, lines[::2], lines[1::2], strict=True):
        want = reference.encode_batch_fast([text])[0].ids
        got = [int(word) for word in id_line.split()]
        want_text = reference.decode(want, skip_special_tokens=False)
        got_text = bytes.fromhex(hex_line).decode(errors="replace")
        tokens += len(want)
        if (got, got_text) != (want, want_text):
            failures += 1
            if failures <= 3:
                print(f"  text {text[:200]!a}")
                print(f"  want {want[:60]} {want_text[:200]!a}")
                print(f"  got  {got[:60]} {got_text[:200]!a}")
    print(f"{folder}: {len(texts)} texts, {tokens} tokens, {failures} texts differ")
    return failures == 0


def transformers_reads_bytes(folder: Path) -> bool:
    from transformers import AutoTokenizer

    text = 'Ā "naïve" e\u0301\\ 中文 😀\x00<|endoftext|>  2023\n'
    results = []
    for model_type in ("llama", "gpt2", "qwen2"):
        (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
        tokenizer = AutoTokenizer.from_pretrained(folder)
        # For this model type transformers imposes Qwen's own pipeline, which starts with NFC.
        sample = text.replace("e\u0301", "é") if model_type == "qwen2" else text
        ids = tokenizer(sample)["input_ids"]
        got = (ids, tokenizer.decode(ids), len(tokenizer), tokenizer.eos_token_id)
        results.append(got == (list(sample.encode()), sample, 256, 0))
        print(f"AutoTokenizer for {model_type}: {'same' if results[-1] else got}")
    return all(results)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", type=Path, nargs="*", help="tokenizer folders and text files")
    parser.add_argument("--program", type=Path, default=Path("build/bin/tokenizer-ids"))
    parser.add_argument("--random", type=int, default=20000, help="how many random texts")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--every-character", action="store_true", help="sweep all of Unicode")
    parser.add_argument("--bytes", action="store_true", help="also check the byte tokenizer")
    args = parser.parse_args()
    folders = [path for path in args.paths if path.is_dir()]
    if not folders and not args.bytes:
        parser.error("name at least one tokenizer folder, or give --bytes")
    texts = [path.read_bytes().decode() for path in args.paths if not path.is_dir()]
    if args.every_character:
        texts += every_character()
    results = [compare(args.program, folder, texts, args.random, args.seed) for folder in folders]
    if args.bytes:
        with tempfile.TemporaryDirectory() as name:
            subprocess.run([args.program, name, "--bytes"], check=True)
            results.append(compare(args.program, Path(name), texts, args.random, args.seed))
            results.append(transformers_reads_bytes(Path(name)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Prints the encoding speed of Lockstep and of `tokenizers` on the same file and cores."""

import argparse
import json
import os
import subprocess
import time
from pathlib import Path

from tokenizers import Tokenizer


def pieces(text: str, size: int) -> list[str]:
    """Cuts at line ends into pieces of at least `size` characters."""
    result = []
    start = 0
    while start < len(text):
        end = text.find("\n", start + size) + 1 or len(text)
        result.append(text[start:end])
        start = end
    return result


def reference_seconds(folder: Path, batch: list[str]) -> float:
    # Loaded each time, so that both sides start with an empty word cache.
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    start = time.perf_counter()
    encodings = tokenizer.encode_batch_fast(batch, add_special_tokens=False)
    seconds = time.perf_counter() - start
    del encodings  # Freeing them is not timed.
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds tokenizer.json")
    parser.add_argument("file", type=Path, help="UTF-8 text")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--program", type=Path, default=Path("build/bin/tokenizer-speed"))
    args = parser.parse_args()
    os.environ["RAYON_NUM_THREADS"] = str(args.threads)
    data = args.file.read_bytes()
    # The library's speed depends on the size of a batch's texts, so it gets the best of several.
    batches = [pieces(data.decode(), size) for size in (200, 2000, 20000)]
    command = [args.program, args.folder, args.file, str(args.threads)]
    runs = []
    theirs = float("inf")
    for _ in range(args.repeats):
        runs.append(json.loads(subprocess.check_output(command)))
        theirs = min(theirs, *(reference_seconds(args.folder, batch) for batch in batches))
    ours = min(run["encode_seconds"] for run in runs)
    load = min(run["load_seconds"] for run in runs)
    megabytes = len(data) / 1e6
    print(f"{megabytes:.1f} MB, {runs[0]['tokens']} tokens, {args.threads} thread(s)")
    print(f"lockstep    {megabytes / ours:7.1f} MB/s (loads in {load:.3f} s)")
    print(f"tokenizers  {megabytes / theirs:7.1f} MB/s")
    print(f"ratio       {theirs / ours:7.1f}")


if __name__ == "__main__":
    main()

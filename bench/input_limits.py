"""Runs `lockstep tokenize` on oversized and on large inputs. Fails if one breaks its bound."""

import argparse
import random
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from capped_run import Caps, Result, run_capped
from cluster import LOCKSTEP, ROOT

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/data"))
from oversized_inputs import (
    MIB,
    OVERSIZED,
    Oversized,
    among_others,
    arrow,
    one_list,
    parquet,
    wide_table,
    zstd,
)

# Unlike the byte tokenizer, it cannot cut a word.
BPE = ROOT / "tests/tokenizer/golden/gpt2"

# Too slow to write or to read for the tests.
HUGE = [
    Oversized("huge.parquet", parquet(lambda: among_others(500)), ".*a page of 500 MiB"),
    Oversized(
        "only-row.parquet", parquet(lambda: among_others(500)[1:2]), ".*a row is over the limit"
    ),
    Oversized("near-page.parquet", parquet(lambda: among_others(120)), ".*over the limit"),
    Oversized(
        "nulls.parquet",
        parquet(lambda: one_list(pa.nulls(100_000_000, pa.int8()))),
        ".*over the limit",
    ),
    Oversized(
        "widest.parquet", lambda path: pq.write_table(wide_table(100_000), path), ".*over the limit"
    ),
    Oversized(
        "index.parquet",
        lambda path: pq.write_table(
            pa.concat_tables([wide_table(100)] * 6000), path, row_group_size=1
        ),
        " has a schema and index",
    ),
    Oversized("huge.arrow", arrow(lambda: among_others(500)), ", row 2.*over the limit"),
    Oversized("blank.csv.zst", zstd(b"text\na\n", b"\n", 5000), " has a run of blank rows"),
    Oversized("blank.jsonl.zst", zstd(b"", b" ", 5000), ".*blank space between records"),
    Oversized("word.txt.zst", zstd(b"", b"x", 5000), ".*over 256 MiB of text"),
]


def tokenize(path: Path, tokenizer: str | Path, caps: Caps) -> tuple[Result, float]:
    shard = path.with_name("tokens.bin")
    start = time.monotonic()
    result = run_capped(
        [LOCKSTEP, "tokenize", path, "--tokenizer", tokenizer, "--output", shard], caps
    )
    seconds = time.monotonic() - start
    path.unlink()
    shard.unlink(missing_ok=True)
    return result, seconds


def check_refusals(folder: Path) -> bool:
    passed = True
    for case in OVERSIZED + HUGE:
        case.write(folder / case.name)
        result, seconds = tokenize(folder / case.name, BPE, Caps(5, 512 * MIB, poll_seconds=0.01))
        refused = re.search(case.name + case.complaint, result.problem) is not None
        verdict = "refused" if refused else f"FAILED: {result.problem or 'accepted'}"
        print(f"{case.name:20} {seconds:4.1f} s {result.peak_bytes // MIB:4} MiB  {verdict}")
        passed &= refused
    return passed


def write_lines(path: Path, header: str, line: str, texts: Any) -> None:
    with pa.output_stream(path) as file:  # It compresses as the name says.
        file.write(header.encode())
        for chunk in texts.chunks:
            file.write("".join(line % text for text in chunk.to_pylist()).encode())


WRITERS: dict[str, Callable[[Path, Any], object]] = {
    "a.txt": lambda path, texts: write_lines(path, "", "%s\n", texts),
    "a.jsonl": lambda path, texts: write_lines(path, "", '{"text": "%s"}\n', texts),
    "a.jsonl.zst": lambda path, texts: write_lines(path, "", '{"text": "%s"}\n', texts),
    "a.csv": lambda path, texts: write_lines(path, "text\n", "%s\n", texts),
    "a.parquet": lambda path, texts: parquet(lambda: texts, use_dictionary=False)(path),
    "batches.arrow": lambda path, texts: arrow(lambda: texts, "lz4")(path),
    "one-batch.arrow": lambda path, texts: arrow(texts.combine_chunks)(path),
}


def check_growth(folder: Path, usual_mib: int) -> bool:
    rng = random.Random(1)
    words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=7)) for _ in range(5000)]
    one_mib = pa.array([" ".join(rng.choices(words, k=256)) for _ in range(512)])
    passed = True
    for name, write in WRITERS.items():
        peaks = []
        for mib in [usual_mib, 10 * usual_mib]:
            write(folder / name, pa.chunked_array([one_mib] * mib))
            result, seconds = tokenize(
                folder / name, "bytes", Caps(600, 512 * MIB, poll_seconds=0.01)
            )
            peaks.append(result.peak_bytes // MIB)
            print(f"{name:16} {mib:5} MiB in {seconds:5.1f} s: {peaks[-1]:4} MiB {result.problem}")
            passed &= not result.problem
        passed &= peaks[1] <= peaks[0] + 32
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", choices=["refusals", "growth"])
    parser.add_argument("--usual-mib", type=int, default=20)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        refused = arguments.only == "growth" or check_refusals(Path(folder))
        flat = arguments.only == "refusals" or check_growth(Path(folder), arguments.usual_mib)
    return 0 if refused and flat else 1


if __name__ == "__main__":
    sys.exit(main())

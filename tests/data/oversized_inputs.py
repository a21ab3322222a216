"""Files past each limit, which are small or quick to write. bench/input_limits.py times them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

MIB = 1 << 20


@dataclass(frozen=True)
class Oversized:
    name: str
    write: Callable[[Path], object]
    complaint: str  # A pattern for what follows the name.


def zstd(start: bytes, unit: bytes, mib: int, end: bytes = b"") -> Callable[[Path], object]:
    """Of `unit` repeated, in frames of a MiB."""

    def write(path: Path) -> None:
        first, middle, last = (
            pa.compress(part, "zstd", asbytes=True)
            for part in [start, unit * (MIB // len(unit)), end]
        )
        path.write_bytes(first + middle * mib + last)

    return write


def parquet(column: Callable[[], Any], **options: Any) -> Callable[[Path], object]:
    settings = {"compression": "zstd", "write_statistics": False, "store_schema": False} | options
    return lambda path: pq.write_table(pa.table({"text": column()}), path, **settings)


def arrow(column: Callable[[], Any], compression: str | None = None) -> Callable[[Path], object]:
    def write(path: Path) -> None:
        table = pa.table({"text": column()})
        options = pa.ipc.IpcWriteOptions(compression=compression)
        with pa.ipc.new_stream(path, table.schema, options=options) as writer:
            writer.write_table(table)

    return write


def among_others(cell_mib: int, byte: bytes = b"x") -> Any:
    return pa.array([b"fine", byte * (cell_mib * MIB), *[b"fine"] * 20], pa.string())


def copies(text: str, count: int) -> Any:
    return pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int8()), count), [text])


def one_list(items: Any) -> Any:
    return pa.ListArray.from_arrays([0, len(items)], items)


def wide_table(columns: int) -> Any:
    return pa.Table.from_arrays([pa.array(["a"])] * columns, [f"c{i}" for i in range(columns)])


def wide_csv(columns: int) -> Callable[[Path], object]:
    header = ",".join(["text", *(f"c{i}" for i in range(1, columns))])
    return lambda path: path.write_text(header + "\n" + ("a," * (columns - 1) + "a\n") * 20)


OVERSIZED = [
    Oversized(
        "page.parquet",
        parquet(lambda: among_others(130)),
        ", from row 1: a page of 130 MiB is over the limit of 128 MiB",
    ),
    Oversized(
        "cell.parquet",
        parquet(lambda: among_others(65)),
        ', row 2: column "text" takes it over the limit of 64 MiB',
    ),
    Oversized(
        "escapes.parquet",
        parquet(lambda: among_others(12, b"\x01")),
        ', row 2: column "text" takes it over the limit of 64 MiB',
    ),
    Oversized(
        "copies.parquet",
        parquet(lambda: one_list(copies("x" * MIB, 1000))),
        ", row 1: with its pages, it unpacks to over the limit of 384 MiB",
    ),
    Oversized(
        "values.parquet",
        parquet(lambda: one_list(pa.nulls(5_000_000, pa.int8()))),
        ', row 1: column "text" takes it over the limit of 4000000 values',
    ),
    Oversized(
        "wide.parquet",
        lambda path: pq.write_table(wide_table(16_385), path),
        " has 16385 columns, which is over the limit of 16384",
    ),
    Oversized(
        "nulls.arrow",
        arrow(lambda: one_list(pa.nulls(100_000_000))),
        ', row 1: column "text" takes it over the limit of 4000000 values',
    ),
    Oversized(
        "copies.arrow",
        arrow(lambda: one_list(copies("x" * MIB, 1000))),
        ', row 1: column "text" takes it over the limit of 64 MiB',
    ),
    Oversized(
        "deep.arrow",
        arrow(lambda: pa.array(["[" * 500_000 + "]" * 500_000], pa.json_())),
        ', row 1: column "text" nests more than 64 levels',
    ),
    Oversized(
        "batch.arrow",
        arrow(lambda: copies("x" * MIB, 390).dictionary_decode(), "zstd"),
        ", from row 1: a compressed batch unpacks to over the limit of 384 MiB",
    ),
    Oversized("wide.csv", wide_csv(100_000), " has 100000 columns, which is over the limit"),
    Oversized(
        "uneven.csv.zst",
        zstd(b"prompt,completion\n", b"a,b,c\n", 158),
        ", row 2: it has 3 cells, but the header has 2",
    ),
    Oversized(
        "cell.csv.zst",
        zstd(b"text\nfine\n", b"x", 500),
        ", row 3: a quote is never closed, or the row is over the limit of 64 MiB",
    ),
    Oversized(
        "header.csv.zst",
        zstd(b"text", b",", 500),
        ", row 1: a quote is never closed, or the header is over the limit of 2 MiB",
    ),
    Oversized(
        "record.jsonl.zst",
        zstd(b'{"text": "', b"x", 500, b'"}'),
        ":1: this record is over the limit of 64 MiB",
    ),
    Oversized(
        "values.jsonl.zst",
        zstd(b'{"text": [', b"{},", 12, b"{}]}"),
        ":1: the JSON holds more than 4000000 values",
    ),
]

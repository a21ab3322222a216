"""Inputs past a limit are refused by name, and those below it are read, in bounded memory."""

import csv
import json
import random
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
from cluster import LOCKSTEP
from cluster_case import main
from dataset_case import DatasetCase
from oversized_inputs import MIB, OVERSIZED, among_others, arrow, copies, parquet

# A child's peak starts at its parent's, so the parent must be small.
MEASURE = """
import os, sys
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(usage.ru_maxrss >> 10, os.waitstatus_to_exitcode(status))
"""


class LimitsCase(DatasetCase):
    def tokenize(self, name: str, tokenizer: str = "bytes") -> tuple[int, int, str]:
        """The exit status, the peak MiB of its largest process, and its errors."""
        command = [LOCKSTEP, "tokenize", name, "--tokenizer", tokenizer, "--output", f"{name}.bin"]
        result = subprocess.run(
            [sys.executable, "-S", "-c", MEASURE, *command],
            cwd=self.folder,
            capture_output=True,
            text=True,
            check=True,
        )
        peak, status = result.stdout.splitlines()[-1].split()
        return int(status), int(peak), result.stderr

    def tokens(self, name: str) -> bytes:
        status, _, errors = self.tokenize(name)
        self.assertEqual(status, 0, errors)
        return (self.folder / f"{name}.bin").read_bytes()


class OversizedTest(LimitsCase):
    def test_each_is_refused_by_name_in_bounded_memory(self) -> None:
        for case in OVERSIZED:
            with self.subTest(case.name):
                case.write(self.folder / case.name)
                status, peak, errors = self.tokenize(case.name)
                self.assertRegex(errors, case.name + case.complaint)
                self.assertEqual(status, 1)
                self.assertLess(peak, 448)

    def test_a_tokenizer_of_endless_values_is_refused_unparsed(self) -> None:
        (self.folder / "tokenizer.json").write_text('{"a": [' + "[]," * 8_000_000 + "[]]}")
        _, peak, errors = self.tokenize(self.write_records([{"text": "a"}]), tokenizer=".")
        self.assertIn("tokenizer.json is over the limit of 8000000 JSON values", errors)
        self.assertLess(peak, 256)

    def test_an_oversized_row_can_be_skipped(self) -> None:
        parquet(lambda: among_others(12, b"\x01"))(self.folder / "a.parquet")
        text = self.preview("a.parquet", bad_records="skip")
        self.assertRegex(text, r"(?s)1 example that could not be read.*row 2")


class LargeButFairTest(LimitsCase):
    def test_a_long_record_gives_the_same_tokens_in_every_format(self) -> None:
        texts = ["short", '中文, "quoted"\n' * 500_000, "last"]
        want = self.tokens(self.write_records([{"text": text} for text in texts]))
        parquet(lambda: texts)(self.folder / "a.parquet")
        arrow(lambda: texts, "lz4")(self.folder / "a.arrow")
        with (self.folder / "a.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["text"], *([text] for text in texts)])
        for name in ["a.parquet", "a.arrow", "a.csv"]:
            self.assertTrue(self.tokens(name) == want, name)

    def test_rows_that_do_not_fit_together_are_each_read_once(self) -> None:
        texts = [f"row {i}" for i in range(200)]
        # Bytes that are no text are not passed on, so only the reader holds them.
        picture = b"\xff" * (6 * MIB)
        indices = [1 if 64 <= i < 128 else 0 for i in range(200)]
        pictures = pa.DictionaryArray.from_arrays(indices, [b"\xff", picture])
        table = pa.table({"text": texts, "scan": pictures})
        pq.write_table(table, self.folder / "a.parquet", row_group_size=150, store_schema=False)
        status, peak, errors = self.tokenize("a.parquet")
        self.assertEqual(status, 0, errors)
        self.assertLess(peak, 400)
        want = self.tokens(self.write_records([{"text": text} for text in texts]))
        self.assertEqual((self.folder / "a.parquet.bin").read_bytes(), want)

    def test_an_arrow_file_of_one_batch_is_not_held_whole(self) -> None:
        scans = pa.repeat(pa.scalar(b"\xff" * MIB), 160)
        table = pa.table({"text": copies("a", 160), "scan": scans})
        with pa.ipc.new_file(self.folder / "a.arrow", table.schema) as writer:
            writer.write_table(table)
        reader = [f"{LOCKSTEP}-tables", "a.arrow", ""]
        with (self.folder / "a.arrow").open() as file:
            lines = subprocess.check_output(["prlimit", f"--data={100 * MIB}", *reader], stdin=file)
        self.assertEqual(lines.count(b'"text":"a"'), 160, lines)

    def test_csv_rows_keep_their_cells_and_numbers_across_blocks(self) -> None:
        rng = random.Random(3)
        pieces = ["a", ",", '"', "\n", "é", " b", "x" * 3000]
        rows = [["w" + "".join(rng.choices(pieces, k=4)), str(i)] for i in range(900)]
        with (self.folder / "a.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["text", "id"], *rows])
        (self.folder / "a.jsonl").write_text("\n".join(json.dumps({"text": r[0]}) for r in rows))
        self.assertTrue(self.tokens("a.csv") == self.tokens("a.jsonl"))
        with (self.folder / "a.csv").open("a") as file:
            file.write("a,b,c\n")
        self.assertIn("row 902: it has 3 cells", self.tokenize("a.csv")[2])


if __name__ == "__main__":
    main()

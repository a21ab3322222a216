"""Runs the built `lockstep`, as a user's script would."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
LOCKSTEP = Path(os.environ.get("LOCKSTEP", ROOT / "build/bin/lockstep"))


def lockstep(*arguments: str | Path) -> str:
    """Returns its standard output."""
    result = subprocess.run([LOCKSTEP, *arguments], capture_output=True, text=True)
    if result.returncode != 0:
        raise RuntimeError(f"lockstep exited with {result.returncode}: {result.stderr}")
    return result.stdout


def write_job(job: dict[str, Any], output_dir: Path) -> Path:
    path = output_dir.with_name(output_dir.name + ".yaml")
    path.write_text(json.dumps(job | {"output_dir": output_dir}, default=str))
    return path


def read_metrics(output_dir: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (output_dir / "metrics.jsonl").read_text().splitlines()]


def run_job(job: dict[str, Any], output_dir: Path) -> list[dict[str, Any]]:
    lockstep("run", write_job(job, output_dir))
    return read_metrics(output_dir)


class Verdicts:
    """Prints each comparison, and remembers whether any failed."""

    def __init__(self) -> None:
        self.failed = False

    def check(self, name: str, difference: float, limit: float) -> None:
        passed = difference <= limit
        self.failed |= not passed
        print(
            f"{'ok  ' if passed else 'FAIL'} {name}: {difference:.2g} (limit {limit:g})", flush=True
        )

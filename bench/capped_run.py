"""Runs a command under a cap on its time, and on the memory of all its processes together."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Caps:
    seconds: float
    memory_bytes: int
    poll_seconds: float = 0.2


@dataclass
class Result:
    output: str = ""
    peak_bytes: int = 0
    problem: str = ""  # Empty if it ended well by itself.


def family_of(pid: int) -> list[int]:
    children = []
    with contextlib.suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            children += (task / "children").read_text().split()
    return [pid, *(member for child in children for member in family_of(int(child)))]


def peak_bytes_of(pid: int) -> int:
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024
    return 0


def run_capped(command: list[str | Path], caps: Caps) -> Result:
    """The peak is the largest sum of the live processes' own resident peaks."""
    result = Result()
    deadline = time.monotonic() + caps.seconds
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdout=output, stderr=errors, process_group=0)
        try:
            while process.poll() is None and not result.problem:
                time.sleep(caps.poll_seconds)
                held = sum(map(peak_bytes_of, family_of(process.pid)))
                result.peak_bytes = max(result.peak_bytes, held)
                if held > caps.memory_bytes:
                    result.problem = f"stopped at {caps.memory_bytes / 2**30:g} GiB"
                if time.monotonic() > deadline:
                    result.problem = f"stopped after {caps.seconds:g} s"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        errors.seek(0)
        if process.wait() != 0 and not result.problem:
            result.problem = "failed: " + "".join(errors.read().strip().splitlines()[-1:])
        result.output = output.read()
    return result

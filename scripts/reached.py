"""Prints the translation units that a change can reach: a CMake target, a tab and a file each.

The change is all that differs, committed or not, from the commit in LOCKSTEP_BASE or else in
.ci/checked-in-full. With LOCKSTEP_TEST_EVERYTHING, or if that commit is unknown, every unit is
reached.
"""

import functools
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

# What decides how every unit is compiled or judged.
SETTINGS = re.compile(
    r"CMakeLists\.txt|CMakePresets\.json|cmake/.*|\.clang-tidy"
    r"|scripts/(install-cuda|install-packages|lint|test)\.sh"
)
INCLUDE = re.compile(r'^\s*(?:#\s*include|import|// Made from) "([^"]+)"', re.MULTILINE)


def changed_files(root: Path) -> set[str] | None:
    """None stands for all of them."""
    if os.environ.get("LOCKSTEP_TEST_EVERYTHING"):
        return None
    base = os.environ.get("LOCKSTEP_BASE") or (root / ".ci/checked-in-full").read_text().strip()
    names: set[str] = set()
    for question in (
        ["diff", "-z", "--name-only", "--no-renames", base, "--"],
        ["ls-files", "-z", "--others", "--exclude-standard"],
    ):
        answer = subprocess.run(["git", "-C", root, *question], capture_output=True, text=True)
        if answer.returncode != 0:
            print(f"Git does not know the commit {base}, so all is checked.", file=sys.stderr)
            return None
        names.update(answer.stdout.split("\0"))
    return None if any(map(SETTINGS.fullmatch, names)) else names


@functools.cache
def includes_of(root: Path, file: Path) -> list[Path]:
    found = []
    for name in INCLUDE.findall(file.read_text()):
        source = re.sub(r"(\.grpc)?\.pb\.(h|cc)$", ".proto", name)
        found += [path for path in (root / source, root / "proto" / source) if path.is_file()]
    return found


def inputs_of(root: Path, unit: Path, flags: str) -> set[Path]:
    pending = [unit, *map(Path, re.findall(r'-include "?([^"]+?\.h)', flags))]
    seen: set[Path] = set()
    while pending:
        file = pending.pop()
        if file not in seen:
            seen.add(file)
            pending += includes_of(root, file)
    return seen


def reached_units(root: Path) -> Iterator[tuple[str, str]]:
    changed = changed_files(root)
    paths = {root / name for name in changed or ()}
    for entry in json.loads((root / "build/compile_commands.json").read_text()):
        output = re.search(r" -o \"?(.*?)CMakeFiles/([^/]+)\.dir/", entry["command"])
        assert output, entry["command"]
        folder, target = output.groups()
        if entry["file"].endswith(".pb.cc"):
            continue
        if (
            changed is None
            or f"{folder}CMakeLists.txt" in changed
            or inputs_of(root, Path(entry["file"]), entry["command"]) & paths
        ):
            yield target, entry["file"]


if __name__ == "__main__":
    for unit in reached_units(Path.cwd()):
        print(*unit, sep="\t")

"""scripts/reached.py, which tells CI what to lint and sanitize, on a small repository."""

import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from cluster import ROOT
from cluster_case import main

FILES = {
    ".gitignore": "build\n",
    ".clang-tidy": "",
    "README.md": "",
    "base/deep.h": "",
    "base/text.h": '#include "base/deep.h"\n',
    "base/text.cc": '#include "base/text.h"\n',
    "cli/CMakeLists.txt": "",
    "cli/main.cc": '#include "v1/job.pb.h"\n',
    "cli/prelude.h": "",
    "proto/v1/job.proto": 'import "v1/spec.proto";\n',
    "proto/v1/spec.proto": "",
}


class ReachedTest(unittest.TestCase):
    def setUp(self) -> None:
        self.root = Path(self.enterContext(tempfile.TemporaryDirectory(prefix="lockstep reach ")))
        unity, main_file = self.root / "build/unity.cxx", self.root / "cli/main.cc"
        prelude = f'-include "{self.root}/cli/prelude.h"'
        commands = [
            {"file": str(unity), "command": "c++ -o base/CMakeFiles/base.dir/unity.o"},
            {"file": str(main_file), "command": f"c++ {prelude} -o cli/CMakeFiles/cli.dir/main.o"},
        ]
        built = {
            "build/unity.cxx": f'#include "{self.root}/base/text.cc"\n',
            "build/compile_commands.json": json.dumps(commands),
        }
        for name, text in (FILES | built).items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text)
        self.git("init")
        self.git("add", ".")
        self.git("commit", "-m", "Start")
        (self.root / ".ci").mkdir()
        (self.root / ".ci/checked-in-full").write_text(self.git("rev-parse", "HEAD"))

    def git(self, *arguments: str) -> str:
        identity = ["-c", "user.name=Test", "-c", "user.email=test@lockstep.invalid"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=self.root, text=True)

    def reached(self, **variables: str) -> list[str]:
        lines = subprocess.check_output(
            [sys.executable, ROOT / "scripts/reached.py"],
            cwd=self.root,
            env={"PATH": os.environ["PATH"], **variables},
            text=True,
        )
        return [line.split("\t")[0] for line in lines.splitlines()]

    def test_a_change_reaches_what_includes_it_or_compiles_it(self) -> None:
        for name, targets in {
            "README.md": [],
            "base/deep.h": ["base"],
            "cli/CMakeLists.txt": ["cli"],
            "cli/prelude.h": ["cli"],
            "proto/v1/spec.proto": ["cli"],
            ".clang-tidy": ["base", "cli"],
        }.items():
            (self.root / name).write_text("// Changed\n")
            self.assertEqual(self.reached(), targets, name)
            self.git("checkout", name)

    def test_committed_changes_count_until_everything_has_been_checked(self) -> None:
        for name in ("base/text.cc", "README.md"):
            (self.root / name).write_text("// Changed\n")
            self.git("commit", "-am", "Change")
        self.assertEqual(self.reached(), ["base"])
        self.assertEqual(self.reached(LOCKSTEP_BASE="HEAD~1"), [])
        self.assertEqual(self.reached(LOCKSTEP_BASE="0" * 40), ["base", "cli"])
        self.assertEqual(self.reached(LOCKSTEP_TEST_EVERYTHING="1"), ["base", "cli"])


if __name__ == "__main__":
    main()

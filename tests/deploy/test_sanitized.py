"""Which sanitizers a change to each of this repository's own files starts."""

import os
import sys
import unittest
from pathlib import Path

from cluster import ROOT
from cluster_case import main

sys.path.append(str(ROOT / "scripts"))
import reached  # noqa: E402

NOT_SHIPPED = {"bench", "build", "runs", "tests"}
NEVER_SANITIZED = {
    "kernels/cuda/attention/cudnn_plan.cc": "only the real cuDNN can run it",
    "store/credentials_main.cc": "it only calls Arrow, which is not built with a sanitizer",
}


@unittest.skipUnless(
    Path(os.environ["LOCKSTEP_BUILD"]).resolve() == (ROOT / "build").resolve(),
    "CI's scripts read only build/",
)
class SanitizedTest(unittest.TestCase):
    def setUp(self) -> None:
        self.tests = reached.read_sanitized_tests(ROOT)

    def started_by(self, *names: str) -> set[str]:
        tests = reached.started_by(ROOT, {ROOT / name for name in names}, self.tests)
        return {f"{test.preset} {test.program}" for test in tests}

    def test_every_shipped_source_starts_one(self) -> None:
        if not any(test.program == "cuda_backend_test" for test in self.tests):
            self.skipTest("it was built without CUDA")
        sources = [
            str(file.relative_to(ROOT))
            for folder in ROOT.iterdir()
            if folder.name not in NOT_SHIPPED and not folder.name.startswith(".")
            for file in folder.rglob("*")
            if file.suffix in (".cc", ".cu", ".h", ".inc", ".proto")
        ]
        self.assertIn("worker/main.cc", sources)
        missed = {name for name in sources if not self.started_by(name)}
        self.assertEqual(missed, set(NEVER_SANITIZED))

    def test_threads_and_the_engine_are_watched_by_the_right_one(self) -> None:
        for name in ("worker/storage/checkpoint/checkpoint_saver.cc", "worker/coordinator_link.cc"):
            self.assertIn("tsan end_to_end_test", self.started_by(name))
        self.assertIn("asan step_loop_test", self.started_by("worker/engine/transformer.cc"))

    def test_a_last_resort_starts_only_for_what_nothing_else_covers(self) -> None:
        engine = {"asan step_loop_test", "tsan step_loop_test"}
        self.assertEqual(self.started_by("worker/engine/trainer.h"), engine)
        self.assertEqual(
            self.started_by("worker/engine/trainer.h", "cli/main.cc"),
            engine | {"tsan end_to_end_test"},
        )
        self.assertEqual(self.started_by("README.md", "tests/end_to_end/command.cc"), set())


if __name__ == "__main__":
    main()

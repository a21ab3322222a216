"""The bundle's check, at toy sizes, on a harness with one GPU."""

import os
import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

from cluster import BINARIES, ROOT
from cluster_case import main

EMULATED = BINARIES.parent / "emulated"
PROGRAMS = ["lockstep", "lockstep-worker", "lockstep-worker-cuda"]
PROGRAMS += ["attention-speed-cuda", "step-speed-cuda"]
# The harness lacks these two programs. The second runs what follows its options.
STAND_INS = {"nvidia-smi": "echo an emulated H100", "compute-sanitizer": 'shift 4 && exec "$@"'}


class Check(unittest.TestCase):
    def check(self, *arguments: str, **variables: str) -> tuple[int, str]:
        """Its exit status, and the summary or else its complaint."""
        folder = Path(self.enterContext(tempfile.TemporaryDirectory(prefix="lockstep check ")))
        jobs = shutil.copy(EMULATED / "emulated_jobs_test", folder / "gpu_jobs_test")
        programs = [jobs, *(EMULATED / name for name in PROGRAMS)]
        subprocess.run([ROOT / "scripts/bundle/assemble.sh", folder, *programs], check=True)
        for name, script in STAND_INS.items():
            (folder / name).write_text(f"#!/bin/sh\n{script}\n")
            (folder / name).chmod(0o755)
        environment = os.environ | {
            "PATH": f"{folder}:{os.environ['PATH']}",
            "LD_LIBRARY_PATH": os.environ["LOCKSTEP_FAKE_NVML"],
            "LOCKSTEP_HARNESS_MACHINE": "gpus=1",
            "PYTHON": "false",
        }
        result = subprocess.run(
            [folder / "check", "--toy", *arguments],
            cwd=folder,
            env=environment | variables,
            capture_output=True,
            text=True,
        )
        print(result.stdout, result.stderr)
        return result.returncode, result.stdout.partition("== Summary")[2] or result.stderr


class EveryStageTest(Check):
    def test_every_stage_passes_or_says_why_it_is_skipped(self) -> None:
        status, summary = self.check()
        self.assertEqual(status, 0)
        passed = set(re.findall(r"(?m)^ok +(\w+):", summary))
        stages = "hopper selftest speed jobs ranks fusions large run engines llmq sanitizer"
        self.assertEqual(passed, set(stages.split()))
        skipped = re.findall(r"(?m)^skipped +(\w+):", summary)
        self.assertEqual(skipped, ["large", "engines", "pytorch"])
        self.assertNotIn("SKIPPED", summary)
        self.assertRegex(summary, r"hopper: .* documents of about 20: forward \d+ TFLOP/s")
        for kind in ("text", "chats"):
            self.assertRegex(
                summary,
                rf"run: {kind}: step 1 ended after [\d.]+ s; [1-9]\d* tokens/s .*"
                r" stalled it \d+ ms; [\d.]+ \w+ in use against a plan of 2\.5\d GiB",
            )


class ChosenStagesTest(Check):
    def test_a_failed_stage_is_named_and_the_next_still_runs(self) -> None:
        status, summary = self.check("--only", "hopper,engines", LOCKSTEP_HARNESS_WGMMA="wrong")
        self.assertEqual(status, 1)
        self.assertRegex(summary, r"(?s)FAILED +hopper:.*disagrees.*ok +engines:")
        self.assertNotIn("selftest", summary)

    def test_an_unknown_stage_is_refused(self) -> None:
        status, complaint = self.check("--only", "speed,sped")
        self.assertEqual(status, 2)
        self.assertRegex(complaint, 'no stage "sped".*hopper selftest')


@unittest.skipUnless(os.environ.get("LOCKSTEP_TEST_EVERYTHING"), "it installs PyTorch")
class PyTorchStageTest(Check):
    def test_peft_runs_and_both_modes_on_both_models(self) -> None:
        where = [f"{ROOT}/scripts/python.sh", "peer", "-c", "import sys; print(sys.executable)"]
        python = subprocess.check_output(where, text=True).strip()
        # A run that was killed leaves half-written libraries in the usual cache.
        cache = self.enterContext(tempfile.TemporaryDirectory())
        status, summary = self.check(
            "--only", "large,pytorch", PYTHON=python, TORCHINDUCTOR_CACHE_DIR=cache
        )
        self.assertEqual(status, 0)
        self.assertEqual(len(re.findall(r"Lockstep is [\d.]+ times that", summary)), 5)


if __name__ == "__main__":
    main()

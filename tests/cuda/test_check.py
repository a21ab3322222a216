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
PROGRAMS = ["lockstep", "lockstep-tables", "lockstep-worker", "lockstep-worker-cuda"]
PROGRAMS += ["attention-speed-cuda", "step-speed-cuda"]
# The harness lacks these two programs. The second runs what follows its options.
STAND_INS = {
    "nvidia-smi": "echo an emulated H100",
    "compute-sanitizer": '[ "$3 $4" = "--report-api-errors no" ] && shift 6 && exec "$@"',
}


class Check(unittest.TestCase):
    def setUp(self) -> None:
        folder = Path(self.enterContext(tempfile.TemporaryDirectory(prefix="lockstep check ")))
        self.folder = folder
        jobs = shutil.copy(EMULATED / "emulated_jobs_test", folder / "gpu_jobs_test")
        programs = [jobs, *(EMULATED / name for name in PROGRAMS)]
        subprocess.run([ROOT / "scripts/bundle/assemble.sh", folder, *programs], check=True)
        for name, script in STAND_INS.items():
            (folder / name).write_text(f"#!/bin/sh\n{script}\n")
            (folder / name).chmod(0o755)

    def check(self, *arguments: str, **variables: str) -> tuple[int, str]:
        """Its exit status, and the summary or else its complaint."""
        folder = self.folder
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
        stages = "hopper selftest speed jobs parquet ranks experts fusions large run engines llmq"
        self.assertEqual(passed, {*stages.split(), "delta", "qwen3_5", "long", "sanitizer"})
        skipped = re.findall(r"(?m)^skipped +(\w+):", summary)
        self.assertEqual(skipped, ["large", "overlap", "engines", "pytorch"])
        self.assertNotIn("SKIPPED", summary)
        self.assertRegex(summary, r"hopper: .* documents of about 20: forward \d+ TFLOP/s")
        self.assertRegex(summary, r"delta_rule: 1 x 72 tokens, .*: forward [\d.]+ ms")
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

    def test_running_out_of_time_fails_only_a_stage_that_had_found_a_fault(self) -> None:
        for said, status, verdict in (
            ("========= COMPUTE-SANITIZER", 0, "skipped +sanitizer: .* time ran out"),
            ("=========     at Kernel+0x70", 1, "FAILED +sanitizer:"),
        ):
            (self.folder / "compute-sanitizer").write_text(f"#!/bin/sh\necho '{said}'; sleep 99\n")
            result = self.check("--only", "sanitizer", "--seconds", "9")
            self.assertEqual(result[0], status)
            self.assertRegex(result[1], verdict)

    def test_gpus_that_cannot_be_used_fail_it(self) -> None:
        status, summary = self.check("--only", "parquet", LOCKSTEP_HARNESS_MACHINE="driver=470.1")
        self.assertEqual(status, 1)
        self.assertRegex(summary, r"(?s)FAILED +finding the GPUs: .*Upgrade the driver.*ok +parq")

    def test_an_unknown_stage_is_refused(self) -> None:
        status, complaint = self.check("--only", "speed,sped")
        self.assertEqual(status, 2)
        self.assertRegex(complaint, 'no stage "sped".*hopper selftest')


class OverlapStageTest(Check):
    def test_two_gpus_are_timed_with_each_size_of_cluster(self) -> None:
        status, summary = self.check("--only", "overlap", LOCKSTEP_HARNESS_MACHINE="gpus=2")
        self.assertEqual(status, 0)
        timed = r"CLUSTER_SIZE=(\d).*\n +overlap: [1-9]\d* tokens/s on 2 workers; [\d.]+ ms"
        self.assertEqual(re.findall(timed, summary), ["0", "2", "4"])


class ContentsTest(Check):
    def test_the_real_bundle_has_these_programs(self) -> None:
        (listed,) = re.findall(r"programs=\(([^)]*)\)", (ROOT / "scripts/bundle.sh").read_text())
        self.assertLessEqual(set(PROGRAMS), set(listed.split()))

    def test_arrow_and_infiniband_need_no_library_of_the_machine(self) -> None:
        libraries = self.folder / "lib"
        opened = [libraries / "libibverbs.so", libraries / "libmlx5.so"]
        opened += [*libraries.glob("lib*-rdmav*.so"), self.folder / "libexec/lockstep-tables"]
        for file in opened:
            loader = [self.folder / "bin/ld.so", "--library-path", libraries, "--list", file]
            listing = subprocess.check_output(list(map(str, loader)), text=True)
            paths = [Path(path) for path in re.findall(r"=> (.*) \(", listing)]
            self.assertIn(libraries / "libc.so.6", paths)
            self.assertEqual([path for path in paths if not path.is_relative_to(self.folder)], [])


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

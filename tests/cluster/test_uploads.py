"""`submit --upload`, `download`, and what the coordinator's storage keeps."""

import glob
import json
import os
import random
import shutil
import signal
import subprocess
from pathlib import Path

from cluster import eventually
from cluster_case import ClusterCase, main

MIB = 1 << 20
SHORT = ["training.steps=4", "resources.workers=1"]


def contents(folder: Path) -> dict[str, bytes]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def names_under(folder: Path) -> list[str]:
    """Path's own globs fail on a folder that is being removed."""
    return [name for _, _, names in os.walk(folder) for name in names]


class Uploads(ClusterCase):
    def setUp(self) -> None:
        super().setUp()
        self.area = self.cluster.folder / "state/lockstep-user-storage/_local"
        self.fetched = self.cluster.folder / "fetched"

    def upload(
        self, *settings: str, output: str = "out", flags: tuple[str, ...] = ()
    ) -> subprocess.CompletedProcess[str]:
        arguments = self.cluster.job_arguments(*SHORT, *settings, output=output)
        return self.cluster.run("submit", *arguments, "--upload", *flags)

    def train(self, *settings: str, output: str = "out") -> str:
        self.assert_exits(submitted := self.upload(*settings, output=output), 0)
        self.assert_exits(self.cluster.run("wait", job := submitted.stdout.strip()), 0)
        return job

    def train_here(self, *settings: str, output: str = "here") -> Path:
        arguments = self.cluster.job_arguments(*SHORT, *settings, output=output)
        self.assert_exits(self.cluster.run("run", *arguments), 0)
        return self.cluster.shared / output

    def download(self, job: str, *flags: object) -> dict[str, bytes]:
        shutil.rmtree(self.fetched, ignore_errors=True)
        result = self.cluster.run("download", job, "--to", self.fetched, *flags)
        self.assert_exits(result, 0, "Downloaded")
        return contents(self.fetched)

    def stored(self, kind: str) -> list[str]:
        return sorted(Path(path).name for path in glob.glob(f"{kind}/*/*", root_dir=self.area))

    def test_the_model_the_adapter_and_kept_steps_come_back_with_a_local_runs_bits(self) -> None:
        cluster, weights = self.cluster, "model.safetensors"
        settings = ["model.lora={rank: 2}", "checkpoint={every_steps: 2, keep_best: 1}"]
        settings += [f"data.validation={cluster.shared}/tokens.bin"]
        (cluster.shared / "model/pytorch_model.bin").write_text("the same weights, as a pickle")
        self.start("a")
        job = self.train(*settings)
        self.assertFalse((cluster.shared / "out").exists())
        self.assertEqual(list(self.area.rglob("pytorch_model.bin")), [])
        here = self.train_here(*settings)
        exported = Path(cluster.ask("status", job)["model_dir"])
        self.assertEqual(self.download(job), contents(exported))
        self.assertEqual(self.download(job, "--adapter"), contents(exported / "adapter"))
        self.assertEqual(self.download(job, "--best")[weights], contents(here / "best")[weights])
        cluster.run("export", here, "--step=2", "--to", early := cluster.folder / "early")
        self.assertEqual(self.download(job, "--step=2")[weights], contents(early)[weights])
        self.assertEqual(
            self.download(job, "--step=2", "--adapter")["adapter_model.safetensors"],
            contents(early)["adapter/adapter_model.safetensors"],
        )
        self.assertEqual(list(self.area.glob("scratch/*/*")), [])

        self.assert_exits(cluster.run("download", job, "--to", self.fetched), 1, "not an empty")
        shutil.rmtree(self.fetched)
        self.assert_exits(cluster.run("download", job, "--to", self.fetched, "--step=3"), 1, "2")
        with (exported / weights).open("r+b") as damaged:
            damaged.write(b"x")
        self.assert_exits(cluster.run("download", job, "--to", self.fetched), 1, weights)
        self.assertEqual(list(cluster.folder.glob("fetched*")), [])

    def test_a_folder_of_data_gives_the_same_files_as_at_home(self) -> None:
        cluster, shared = self.cluster, self.cluster.shared
        tokens = (shared / "tokens.bin").read_bytes()
        for name in ["held out [1].bin", "same again.bin"]:
            (shared / name).write_bytes(tokens)
        (shared / "link.bin").symlink_to("tokens.bin")
        cluster.job_file = cluster.job_file.rename(shared / ".job.yaml")
        settings = [f"data.train={shared}", f"data.validation={shared}/held*.bin"]
        here = self.train_here(*settings)
        self.start("a")
        job = self.train(*settings)
        got = self.download(job)["model.safetensors"]
        self.assertEqual(got, (here / "model/model.safetensors").read_bytes())
        in_place = cluster.submit(*SHORT, *settings, output="here")
        cluster.ask("wait", in_place)
        self.assertEqual(self.download(in_place), contents(here / "model"))
        names = sorted(path.name for path in self.area.glob("inputs/*/shared/*"))
        self.assertEqual(names, ["held out [1].bin", "link.bin", "same again.bin"])

    def test_a_job_resumes_when_submitted_again_and_branches_from_either_side(self) -> None:
        cluster, steps = self.cluster, ["training.steps=6", "schedule.kind=constant"]
        self.train_here(steps[1], output="parent")
        want = (self.train_here(*steps) / "model/model.safetensors").read_bytes()
        self.start("a")
        first = self.train(steps[1])
        jobs = [
            self.train(*steps, f"branch_from.output_dir={cluster.shared / parent}", output=output)
            for parent, output in [("parent", "from here"), ("out", "from there")]
        ]
        for job in [*jobs, self.train(*steps)]:
            self.assertEqual(self.steps_watched(job), [5, 6])
            self.assertEqual(self.download(job)["model.safetensors"], want)
        result = cluster.run("download", first, "--to", cluster.folder / "stale")
        self.assert_exits(result, 1, "has trained on")

    def test_jobs_follow_and_compare_and_their_files_go_with_the_last(self) -> None:
        cluster, shared = self.cluster, self.cluster.shared
        self.start("")
        arguments = cluster.job_arguments(*SHORT)
        sweep = cluster.ask("sweep", *arguments, "--upload", "--vary=training.seed=1,2")
        first, second = (job["id"] for job in sweep["jobs"])
        # The job to wait for wins over what an earlier download left at its path.
        shutil.copytree(shared / "model", shared / "out/seed=1/model")
        follows = f"model.path={shared}/out/seed=1/model"
        result = self.upload(follows, output="later", flags=("--after", first))
        self.assert_exits(result, 0, f"already has {shared}/tokens.bin")
        later = result.stdout.strip()
        self.assert_exits(cluster.run("download", later, "--to", self.fetched), 1, "never started")
        cluster.start_agent("a", 2)
        self.assert_exits(cluster.run("wait", sweep["id"], later), 0)
        self.assertEqual(
            cluster.ask("status", later)["spec"]["model"]["path"],
            cluster.ask("status", first)["model_dir"],
        )
        runs = cluster.ask("compare", sweep["id"])["runs"]
        self.assertEqual([run["settings"] for run in runs], [{"training.seed": s} for s in "12"])

        for job in (first, second):
            self.assert_exits(cluster.run("delete", job), 0, "go too")
        left = (["tokens.bin"], ["later", "seed=1"])
        eventually(lambda: (self.stored("inputs"), self.stored("outputs")) == left)
        cluster.kill_coordinator()
        cluster.start_coordinator()
        self.assertIn("model.safetensors", self.download(later))
        cluster.ask("delete", later)
        eventually(lambda: names_under(self.area) == ["area.json"])

    def test_broken_transfers_go_on(self) -> None:
        cluster = self.cluster
        # An export has a copy of this file.
        ballast = random.Random(1).randbytes(24 * MIB)
        (cluster.shared / "model/tokenizer.model").write_bytes(ballast)
        self.start("a")
        self.faults.arm("coordinator", "write", "_local/scratch/", "kill-after", skip=9)
        submit = ["submit", *cluster.job_arguments(*SHORT), "--upload"]
        client = cluster.spawn("first", *submit)
        cluster.coordinator.wait()
        client.kill()
        (partial,) = self.area.glob("scratch/*")
        self.assertGreater(arrived := partial.stat().st_size, MIB)
        cluster.start_coordinator()
        self.assert_exits(result := self.upload(), 0, f"Uploaded {24 - arrived // MIB} MiB")
        self.assert_exits(cluster.run("wait", job := result.stdout.strip()), 0)

        for interrupted in (True, False):
            self.faults.disarm()
            self.faults.arm("download", "write", "fetched.partial-", "hold", skip=6)
            client = cluster.spawn("download", "download", job, "--to", self.fetched)
            eventually(self.faults.fired)
            if interrupted:
                client.send_signal(signal.SIGTERM)
                self.assertEqual(client.wait(), 1)
                self.assertEqual(list(cluster.folder.glob("fetched*")), [])
        cluster.kill_coordinator()
        cluster.start_coordinator()
        self.faults.release()
        self.assertEqual(client.wait(), 0)
        self.assertTrue((self.fetched / "tokenizer.model").read_bytes() == ballast)

    def test_errors_name_the_users_own_paths_and_say_when_to_upload(self) -> None:
        cluster, shared = self.cluster, self.cluster.shared
        (elsewhere := cluster.folder / "elsewhere").mkdir()
        self.start("", "--allow-path", str(elsewhere))
        self.assert_exits(cluster.run("submit", *cluster.job_arguments()), 1, "with --upload")
        missing = f"data.train={elsewhere}/missing.txt"
        self.assert_exits(self.upload(missing), 2, "does not exist", "on your machine either")
        (shared / "bad.jsonl").write_text(json.dumps({"text": "a"}) + "\n{\n")
        result = self.upload(f"data.train={shared}/bad.jsonl", "data.tokenizer=bytes")
        self.assert_exits(result, 2, f"{shared}/bad.jsonl:2")
        result = self.upload(output=str(self.area / "inputs"))
        self.assert_exits(result, 2, "is in the coordinator's storage")


if __name__ == "__main__":
    main()

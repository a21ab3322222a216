"""Jobs whose inputs and output lie in an S3 bucket, on SeaweedFS."""

import hashlib
import json
import os
import random
import shutil
import signal
import subprocess
import tempfile
import threading
import unittest
from pathlib import Path

from cluster import ROOT, Json, eventually
from cluster_case import ClusterCase, main
from object_store import KEY_ID, SECRET, ObjectStore, Request
from seeded_rollouts import seeded_rollouts

INPUTS = ["model.path=s3://runs/my inputs/a+b", "data.train=s3://runs/my inputs/*.bin"]
COPIES = "cache/objects/*.blocks"
SHORT = ["resources.workers=1", "training.steps=4"]


@unittest.skipUnless(ObjectStore.available(), "weed is not on the PATH")
class BucketsTest(ClusterCase):
    store: ObjectStore

    @classmethod
    def setUpClass(cls) -> None:
        cls.store = ObjectStore(Path(cls.enterClassContext(tempfile.TemporaryDirectory())))
        cls.addClassCleanup(cls.store.close)

    def setUp(self) -> None:
        super().setUp()
        self.store.reset("out")
        self.cluster.environment |= self.store.environment
        self.store.put_folder("my inputs/a+b", self.cluster.shared / "model")
        self.store.put("my inputs/tokens.bin", (self.cluster.shared / "tokens.bin").read_bytes())

    def train(self, *settings: str, output: str) -> subprocess.CompletedProcess[str]:
        return self.cluster.run("run", *self.cluster.job_arguments(*settings, output=output))

    def metrics(self, output: str) -> list[Json]:
        return [json.loads(line) for line in self.store.get(f"{output}/metrics.jsonl").splitlines()]

    def assert_like_local(self, *settings: str, output: str = "out") -> None:
        self.assert_exits(self.train(*settings, output="local"), 0)
        got, want = self.metrics(output), self.cluster.metrics("local")
        self.assertEqual(*([(m["step"], m["loss"]) for m in each] for each in (got, want)))
        weights = self.store.model(output)["model.safetensors"]
        self.assertTrue(weights == self.cluster.weights("local"))

    def hold_first(self, method: str, part: str) -> tuple[threading.Event, threading.Event]:
        """The first event says that such a request has come, and the second lets it through."""
        arrived, released = threading.Event(), threading.Event()
        self.addCleanup(released.set)

        def hold(request: Request) -> str:
            if request.method == method and part in request.path and not arrived.is_set():
                arrived.set()
                released.wait(60)
            return ""

        self.store.fault = hold
        return arrived, released

    def test_a_flaky_store_and_a_killed_worker_cost_no_bits(self) -> None:
        self.start("ab")
        arrived, released = self.hold_first("PUT", "step-00000020/rank-00001")
        hold, dice = self.store.fault, random.Random(1)
        faults = ["throttle", "refuse", "lose answer", *[""] * 25]

        def spoil(request: Request) -> str:
            is_download = request.method == "GET" and "my inputs/" in request.path
            return hold(request) or ("" if is_download else dice.choice(faults))

        self.store.fault = spoil
        job = self.cluster.submit(*INPUTS, output="s3://runs/out")
        self.assertTrue(arrived.wait(60))
        self.cluster.signal(self.cluster.ask("status", job)["workers"][0]["pid"], signal.SIGKILL)
        released.set()
        self.assert_exits(self.cluster.run("wait", job), 0)
        self.assertEqual(self.cluster.ask("status", job)["restarts"], 1)
        self.assert_like_local()

        # Two workers, two attempts and the coordinator share this machine's cache.
        downloads = [r.path for r in self.store.requests if "Range" in r.headers]
        for name in ("a+b/model.safetensors", "tokens.bin"):
            self.assertEqual(downloads.count(f"/runs/my inputs/{name}"), 1, name)
        for request in self.store.requests:
            if request.method == "PUT" and request.path.endswith("/manifest.json"):
                self.assertEqual(request.headers["If-None-Match"], "*")
        self.assertNotIn(".lock", self.store.keys("out/"))
        kept = [*self.cluster.folder.glob("*.log"), *self.cluster.folder.glob("state/*.db*")]
        written = [self.store.get(f"out/{key}") for key in self.store.keys("out/")]
        for contents in [*map(Path.read_bytes, kept), *written]:
            self.assertNotIn(SECRET.encode(), contents)
            self.assertNotIn(KEY_ID.encode(), contents)

    def test_the_commands_take_a_buckets_folders(self) -> None:
        cluster, out = self.cluster, "s3://runs/out"
        settings = [*SHORT, "model.lora={rank: 2}", "checkpoint.keep_best=1"]
        settings += [f"data.validation={cluster.shared / 'tokens.bin'}"]
        self.assert_exits(self.train(*INPUTS, *settings, output=out), 0)
        self.assert_like_local(*settings)
        local = cluster.shared / "local"
        for folder in ("", "/model", "/best", "/adapter"):
            got = cluster.ask("eval", out + folder, "s3://runs/my inputs/tokens.bin")
            want = cluster.ask("eval", f"{local}{folder}", cluster.shared / "tokens.bin")
            self.assertEqual(got["loss"], want["loss"], folder)
        self.assertIn(out, cluster.run("compare", out, local).stdout)

        # The job trains on, but keeps the checkpoint that is being exported.
        arrived, released = self.hold_first("PUT", "copy/config.json")
        export = cluster.spawn("export", "export", out, "--to", "s3://runs/copy")
        self.assertTrue(arrived.wait(60))
        self.assert_exits(self.train(*INPUTS, *settings, "training.steps=6", output=out), 0)
        released.set()
        self.assertEqual(export.wait(), 0)
        sums = self.store.get("copy/lockstep/SHA256SUMS").decode().splitlines()
        listed = {line[66:]: line[:64] for line in sums}
        self.assertEqual(
            self.store.keys("copy/"), sorted([*listed, "lockstep/SHA256SUMS", "lockstep/job.json"])
        )
        self.assertEqual(
            listed["model.safetensors"], hashlib.sha256(cluster.weights("local")).hexdigest()
        )
        self.assert_exits(cluster.run("export", out, "--to", "s3://runs/copy"), 1, "not an empty")

        # No link leads to the earlier exports.
        exports = {key.split("/")[0] for key in self.store.keys("out/models/")}
        self.assertEqual(exports, {"step-00000006-attempt-0002"})
        self.assertEqual([line["step"] for line in self.metrics("out")], [1, 2, 3, 4, 5, 6])

    def test_a_prefix_belongs_to_one_job_and_a_changed_input_is_noticed(self) -> None:
        cluster, out = self.cluster, "s3://runs/out"
        arrived, released = self.hold_first("PUT", "/manifest.json")
        arguments = cluster.job_arguments(*INPUTS, *SHORT, output=out)
        first = cluster.spawn("first", "run", *arguments)
        self.assertTrue(arrived.wait(60))
        self.assert_exits(cluster.run("run", *arguments), 1, "in use by another job")
        released.set()
        self.assertEqual(first.wait(), 0)
        other = self.train(*INPUTS, *SHORT, "training.global_batch_size=5", output=out)
        self.assert_exits(other, 1, "belongs to a different job")
        tokens = bytearray(self.store.get("my inputs/tokens.bin"))
        tokens[-2] ^= 2
        self.store.put("my inputs/tokens.bin", bytes(tokens))
        for blocks in cluster.folder.glob(COPIES):
            os.utime(blocks.with_suffix(""), (0, 0))
        cluster.environment["LOCKSTEP_CACHE_GIB"] = "0"
        self.assert_exits(cluster.run("run", *arguments), 1, "my inputs/tokens.bin")
        sizes = [blocks.with_suffix("").stat().st_size for blocks in cluster.folder.glob(COPIES)]
        self.assertEqual(sizes.count(len(tokens)), 1, "the cache keeps the old tokens")

    def test_a_stale_attempt_publishes_nothing_and_its_parts_are_removed(self) -> None:
        self.start("ab", "--lease-seconds=2")
        for key in ("out/checkpoints/attempt-0001/step-00000002/rank-00000.safetensors", "out/x"):
            self.store.send("POST", key, "uploads")
        arrived, released = self.hold_first("PUT", "/model.link")
        job = self.cluster.submit(*SHORT, output="s3://runs/out")
        self.assertTrue(arrived.wait(60))
        (worker,) = self.cluster.ask("status", job)["workers"]
        self.cluster.agents[worker["node"]].send_signal(signal.SIGSTOP)
        self.assert_exits(self.cluster.run("wait", job), 0)
        released.set()
        eventually(lambda: not self.cluster.workers())
        self.assertEqual(self.store.get("out/model.link"), b"models/step-00000004-attempt-0002\n")
        self.assertEqual(self.store.unfinished_uploads("out/"), ["x"])
        self.assert_like_local(*SHORT)

    def test_long_listings_multipart_files_and_cut_downloads(self) -> None:
        cluster = self.cluster
        model = cluster.shared / "model"
        config = json.loads((model / "config.json").read_text()) | {"intermediate_size": 12_000}
        (model / "config.json").write_text(json.dumps(config))
        for file in (ROOT / "tests/stored/v1/start").glob("tokenizer*"):
            shutil.copy(file, model)
        notes = cluster.shared / "notes"
        (notes / "more notes").mkdir(parents=True)
        (notes / "a & b.txt").write_text("Text on the listing's second page. " * 200)
        (notes / "more notes/ü %41.txt").write_text("And some below it. " * 50)
        self.store.put_folder("notes", notes)
        for i in range(1001):
            self.store.put(f"notes/.hidden-{i}", b"")
        seen: set[str] = set()

        def spoil_once(request: Request) -> str:
            completes = request.method == "POST" and "uploadId" in request.path
            if request.path in seen or not (completes or "Range" in request.headers):
                return ""
            seen.add(request.path)
            return "lose answer" if completes else "cut answer"

        self.store.fault = spoil_once
        settings = [*SHORT, "training={steps: 1, global_batch_size: 1}", "model.init=random"]
        out = "s3://runs/out"
        self.assert_exits(self.train(*settings, "data.train=s3://runs/notes", output=out), 0)
        self.assert_like_local(*settings, f"data.train={notes}")
        self.assertTrue(any("partNumber=4" in request.path for request in self.store.requests))
        self.assertEqual(self.store.unfinished_uploads("out/checkpoints"), [])
        # These weights fill two of the cache's blocks.
        prompt = ["--prompt=Text", "--max-tokens=3", "--temperature=0"]
        got = cluster.run("sample", f"{out}/model", *prompt)
        self.assert_exits(got, 0)
        want = cluster.run("sample", cluster.shared / "local/model", *prompt)
        self.assertEqual(got.stdout, want.stdout)

    def test_prefixes_confine_jobs_and_credentials_come_from_the_chain(self) -> None:
        cluster = self.cluster
        policy = cluster.folder / "policy.yaml"
        policy.write_text("default: {folders: ['s3://runs/my inputs', 's3://runs/out/$USER']}")
        cluster.secure("127.0.0.1")
        token = cluster.run("credentials", cluster.folder / "keys", "--add-user", "ann").stdout
        allowed = ["--allow-path=s3://runs/my inputs/", "--allow-path=s3://runs/out"]
        self.start("", *allowed, f"--policy={policy}")

        def check(
            *settings: str, output: str = "s3://runs/out/a"
        ) -> subprocess.CompletedProcess[str]:
            arguments = cluster.job_arguments(*INPUTS, *settings, output=output)
            return cluster.run("submit", *arguments, "--validate-only")

        self.assert_exits(check(), 0)
        self.store.requests.clear()
        for outside in ("s3://runs/outer", "s3://runs/out/../outer", "s3://outer/out"):
            self.assert_exits(check(output=outside), 1, "--allow-path")
            for key in ("model.path", "data.train", "data.tokenizer"):
                self.assert_exits(check(f"{key}={outside}"), 1, "--allow-path")
        self.assertEqual([r.path for r in self.store.requests if "outer" in r.path], [])
        cluster.environment["LOCKSTEP_TOKEN_FILE"] = token.strip()
        self.assert_exits(check(output="s3://runs/out/ann/a"), 0)
        self.assert_exits(check(output="s3://runs/out/anna"), 1, "policy")

        def plan(output: str = "s3://runs/out") -> subprocess.CompletedProcess[str]:
            return cluster.run("plan", *cluster.job_arguments(*INPUTS, output=output))

        self.assert_exits(plan("s3://missing/out"), 1, "NoSuchBucket")
        self.assert_exits(plan("s3://127.0.0.1:1/runs"), 2, "AWS_* variables")
        cluster.environment["AWS_SECRET_ACCESS_KEY"] = "wrong-secret"
        refused = plan()
        self.assert_exits(refused, 1, "SignatureDoesNotMatch", "credentials")
        self.assertNotIn("wrong-secret", refused.stderr)
        environment = cluster.environment
        for name in [name for name in environment if name.startswith("AWS_")]:
            if not name.endswith(("_FILE", "_DISABLED", "_URL")) or "TOKEN" in name:
                del environment[name]
        self.assert_exits(plan(), 1, "no AWS credentials")
        environment["AWS_PROFILE"] = "training"
        Path(environment["AWS_SHARED_CREDENTIALS_FILE"]).write_text(
            f"[training]\naws_access_key_id = {KEY_ID}\naws_secret_access_key = {SECRET}\n"
        )
        Path(environment["AWS_CONFIG_FILE"]).write_text("[profile training]\nregion = eu-west-3\n")
        self.assert_exits(plan(), 0)
        self.assertIn("/eu-west-3/s3/", self.store.requests[-1].headers["Authorization"])

    def test_a_store_that_is_down_is_named(self) -> None:
        self.store.fault = lambda _: "throttle"
        result = self.train(*INPUTS, output="s3://runs/out")
        self.assert_exits(result, 1, "HTTP 503", self.store.environment["AWS_ENDPOINT_URL"])
        self.assertLess(len(self.store.requests), 40)

    def test_a_policy_job_publishes_its_weights_in_a_bucket(self) -> None:
        self.start("a")
        self.cluster.job_file.write_text(
            "model: {path: model}\ndata: {sequence_length: 24}\n"
            "training: {objective: policy, steps: 2, precision: fp32}\n"
            "resources: {device: cpu, workers: 1, threads: 1}\n"
        )
        job = self.cluster.submit(output="s3://runs/out")
        rollouts = self.cluster.folder / "rollouts.jsonl"
        for step in (1, 2):
            rollouts.write_text("".join(json.dumps(r) + "\n" for r in seeded_rollouts(step, 4)))
            answer = json.loads(self.cluster.run("step", job, rollouts, "--step", step).stdout)
        self.assert_exits(self.cluster.run("wait", job), 0)
        published = answer["weights_dir"].removeprefix("s3://runs/") + "/model.safetensors"
        self.assertTrue(self.store.get(published) == self.store.model("out")["model.safetensors"])


if __name__ == "__main__":
    main()

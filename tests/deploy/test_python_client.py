"""The client as pip installs it, against a real coordinator with TLS and tokens."""

import hashlib
import importlib
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import grpc
import yaml
from cluster import ROOT, eventually
from cluster_case import ClusterCase, main
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.json_format import ParseDict
from manual import code_blocks

# Each key, with ways in which people write its value.
SPELLINGS = {
    "name": ["no", "1.10", "'a: b'", '"é #1"', "007"],
    "data.train": ["tokens.bin", "[./tokens.bin]", "[{path: '*.bin', format: Tokens, weight: 2}]"],
    "data.shuffle": ["off", "True", "~"],
    "data.tokenizer": ["bytes", "null"],
    "data.template_variables": [
        "{a: off, b: 'no', c: 007, d: 1.5, e: ~}",
        "{a: [1, {b: ~}], c: x}",
    ],
    "training.steps": ["1_0", "1e1", "12.0", "'7'"],
    "training.seed": ["18446744073709551615", "010"],
    "training.precision": ["BF16", "fp16"],
    "optimizer.adamw.learning_rate": ["3e-4", "1", ".001"],
    "resources.priority": ["-3", "+2"],
    "schedule.kind": ["wsd", "constant"],
    "tuning.sharding": ["none", "gradients"],
    "output_dir": ["out/", "../shared/a b", "./x/../y"],
}
MISTAKES = {
    "training.steps": ["1.000", "1.5", "many", "[1]", "3000000000"],
    "training.stepz": ["1"],
    "training.seed": ["-1"],
    "training.precision": ["unspecified", "int8"],
    "data.shuffle": ["maybe"],
    "data.template_variables": ["true"],
    "optimizer.adamw.epsilon": ["nan", ".inf", "{a: 1}"],
    "schedule": ["cosine"],
}


def nested_yaml(values: dict[str, str], depth: int = 0) -> str:
    text = ""
    for name in dict.fromkeys(key.split(".")[0] for key in values):
        inner = {k.partition(".")[2]: v for k, v in values.items() if k.startswith(name + ".")}
        rest = f" {values[name]}\n" if name in values else "\n" + nested_yaml(inner, depth + 1)
        text += f"{'  ' * depth}{name}:{rest}"
    return text


class PythonClientTest(ClusterCase):
    lockstep: Any
    site: str

    @classmethod
    def setUpClass(cls) -> None:
        scratch = cls.enterClassContext(tempfile.TemporaryDirectory(prefix="lockstep client "))
        cls.site = f"{scratch}/site"
        # From a copy of its folder alone, by way of the source archive.
        source = shutil.copytree(ROOT / "python", f"{scratch}/source")
        build = [sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", scratch]
        subprocess.run(build, cwd=source, check=True)
        (archive,) = Path(scratch).glob("*.tar.gz")
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-cache-dir"]
        offline = ["--no-index", "--no-deps", "--no-build-isolation"]
        subprocess.run([*install, *offline, "--target", cls.site, str(archive)], check=True)
        sys.path.insert(0, cls.site)
        cls.lockstep = importlib.import_module("lockstep")

    def setUp(self) -> None:
        super().setUp()
        self.cluster.secure("127.0.0.1")
        self.cluster.start_coordinator()
        self.client = self.connect("submitter")

    def connect(self, role: str) -> Any:
        keys = self.cluster.folder / "keys"
        return self.enterContext(
            self.lockstep.Client(
                self.cluster.address, ca_file=keys / "ca.pem", token_file=keys / f"{role}.token"
            )
        )

    def assert_refused(self, code: grpc.StatusCode, text: str, call: Any, *arguments: Any) -> None:
        with self.assertRaisesRegex(self.lockstep.RequestError, text) as raised:
            call(*arguments)
        self.assertEqual(raised.exception.code, code)

    def test_a_watch_sees_each_step_once_across_a_restart_of_the_coordinator(self) -> None:
        self.cluster.start_agent("a", 2)
        self.hold_at(25)
        job = self.client.submit(self.cluster.job_file, {"name": "first"}, request_id="once")
        again = self.client.submit(self.cluster.job_file, {"name": "first"}, request_id="once")
        self.assertEqual(again.id, job.id)
        losses = []
        for event in self.client.watch(job.id):
            if event.HasField("step"):
                losses.append(event.step.loss)
                if event.step.step == 25:
                    self.cluster.kill_coordinator()
                    self.faults.release()
                    self.cluster.start_coordinator()
        self.assertEqual(losses, [line["loss"] for line in self.cluster.metrics()])
        self.assertEqual(len(losses), 40)
        self.assertTrue(Path(self.client.wait(job.id).model_dir, "model.safetensors").exists())
        self.assertEqual(
            len(list(self.client.logs(job.id))),
            len(self.cluster.run("logs", job.id).stdout.splitlines()),
        )
        self.assertEqual([node.name for node in self.client.nodes()], ["a"])

    def test_it_uploads_what_the_command_would_and_downloads_the_model(self) -> None:
        cluster, shared, client = self.cluster, self.cluster.shared, self.client
        cluster.start_agent("a", 2)
        for name in ["data/a b.bin", "data/in/c.bin", "data/held.bin", "data/.hidden.bin"]:
            (shared / name).parent.mkdir(exist_ok=True)
            shutil.copy(shared / "tokens.bin", shared / name)
        (shared / "data/link.bin").symlink_to("a b.bin")
        (shared / "model/tokenizer.model").write_bytes(random.Random(1).randbytes(5 << 20))
        for name in ["model/merges.txt", "model/optimizer.pt"]:
            (shared / name).touch()
        paths = {"data.train": shared / "data", "data.validation": shared / "d*/held.bin"}
        overrides = paths | {"training.steps": 2}
        calls = []

        def break_off(path: str, done: int, total: int) -> None:
            calls.append((Path(path).name, done, total))
            if len(calls) == 3:
                raise InterruptedError

        with self.assertRaises(InterruptedError):
            client.submit(cluster.job_file, overrides, upload=True, progress=break_off)
        job = client.submit(cluster.job_file, overrides, upload=True, progress=break_off)
        sent = [done for name, done, _ in calls if name == "model"]
        self.assertEqual(sent, sorted(sent))
        exported = Path(client.wait(job.id).model_dir)
        arguments = cluster.job_arguments(*(f"{key}={value}" for key, value in overrides.items()))
        theirs = cluster.ask("submit", *arguments, "--upload", "--validate-only")["spec"]
        ours = ParseDict(theirs, self.lockstep.JobSpec())
        self.assertEqual((ours.model, ours.data), (job.spec.model, job.spec.data))

        fetched = client.download(job.id, cluster.folder / "fetched")
        subprocess.run(["diff", "-r", exported, fetched], check=True)
        with (exported / "tokenizer.model").open("ab") as damaged:
            damaged.write(b"x")
        with self.assertRaisesRegex(self.lockstep.Error, "tokenizer.model.* checksum"):
            client.download(job.id, cluster.folder / "damaged")
        self.assertEqual(list(cluster.folder.glob("damaged*")), [])

    def test_the_storage_takes_only_plain_names_and_the_listed_bytes(self) -> None:
        api, connection = self.lockstep._transfer.api, self.client._connection
        digest, invalid = hashlib.sha256(b"ab").hexdigest(), grpc.StatusCode.INVALID_ARGUMENT

        def create(*names: str, size: int = 2, sha256: str = digest) -> Any:
            files = [api.File(name=name, size=size, sha256=sha256) for name in names]
            request = api.CreateFolderRequest(files=files)
            return connection.call("CreateFolder", request, api.CreateFolderResponse)

        def send(offset: int, data: bytes, sha256: str = digest) -> None:
            piece = api.FilePiece(sha256=sha256, offset=offset, data=data)
            messages = [api.UploadFilesRequest(piece=piece).SerializeToString()]
            connection.send("UploadFiles", messages, api.UploadFilesResponse, None)

        for name in ["", "/a", "../a", "a/../../b", "a//b", "a/", "./a", "a\0b", "a" * 300]:
            self.assert_refused(invalid, "file name", create, name)
        self.assert_refused(invalid, "twice", create, "a", "a")
        self.assert_refused(invalid, "both a file and a folder", create, "a", "a-b", "a/b")
        self.assert_refused(invalid, "20000", create, *map(str, range(20_001)))
        self.assert_refused(invalid, "SHA-256", lambda: create("a", sha256="../" * 21 + "a"))
        self.assert_refused(invalid, "true size", lambda: create("a", size=-1))
        self.assert_refused(grpc.StatusCode.ABORTED, "not expect", send, 0, b"ab")
        self.assertEqual(create("a", "b/c").missing, {digest: 0})
        self.assert_refused(grpc.StatusCode.ABORTED, "not expect", send, 1, b"b")
        self.assert_refused(invalid, "outside", send, 0, b"abc")
        self.assert_refused(grpc.StatusCode.DATA_LOSS, "checksum", send, 0, b"ba")
        send(0, b"a")
        self.assertEqual(create("a", "b/c").missing, {digest: 1})
        send(0, b"ab")  # What has come already counts once.
        folder = create("b/c", "a").id
        (stored,) = self.cluster.folder.glob(f"state/*/*/inputs/{folder}")
        self.assertEqual([(stored / name).read_text() for name in ("a", "b/c")], ["ab", "ab"])

        request = api.CreateJobRequest(spec=self.lockstep.load_job(self.cluster.job_file))
        for place, code in [
            (f"{folder}/../../x", invalid),
            ("0/a", grpc.StatusCode.FAILED_PRECONDITION),
        ]:
            request.uploads.paths[request.spec.model.path] = place
            self.assert_refused(
                code, "upload", connection.call, "CreateJob", request, self.lockstep.Job
            )

    def test_a_policy_step_may_be_larger_than_a_message(self) -> None:
        self.cluster.start_agent("a")
        job = self.client.submit(
            {
                "model": {"path": str(self.cluster.shared / "model"), "lora": {"rank": 2}},
                "training": {"objective": "policy", "steps": 2, "precision": "fp32"},
                "output_dir": str(self.cluster.shared / "out"),
            }
        )
        rollout = {
            "prompt_ids": [200],
            "completion_ids": [260] * 31,
            "logprobs": [-5.5] * 31,
            "advantage": [1.0] * 31,
        }
        step, invalid = self.client.step, grpc.StatusCode.INVALID_ARGUMENT
        many = [self.lockstep.Rollout(**rollout)] * 13_500
        self.assertGreater(sum(one.ByteSize() for one in many), 4 << 20)
        bad = rollout | {"advantage": float("nan")}
        self.assert_refused(invalid, "rollout 13501: advantage", step, job.id, 1, [*many, bad])
        with self.assertRaisesRegex(ValueError, "rollout 2: prompt_ids"):
            step(job.id, 1, [rollout, rollout | {"prompt_ids": ["a"]}])
        reader = self.connect("reader").step
        self.assert_refused(grpc.StatusCode.PERMISSION_DENIED, "role", reader, job.id, 1, [rollout])

        cut_off = self.lockstep._rollouts.step_messages(job.id, 1, many, {})[:1]
        send, reply = self.client._connection.send, self.lockstep.StepMetrics
        self.assert_refused(invalid, "last message", send, "StepJob", cut_off, reply, None)

        many = many[:3500]  # Still two messages, and many chunks for the worker.
        metrics = step(job.id, 1, many, figures={"reward": 1})
        self.assertEqual((metrics.tokens, metrics.figures["reward"]), (3500 * 31, 1))
        self.assertTrue(Path(metrics.weights_dir, "adapter_config.json").exists())
        self.assertEqual(step(job.id, 1, iter(many)), metrics)
        self.client.pause(job.id)
        eventually(lambda: self.client.get(job.id).state == self.lockstep.Job.PAUSED)
        self.assertRaises(TimeoutError, step, job.id, 2, [rollout], timeout=0.3)

    def test_a_queued_job_is_paused_resumed_cancelled_and_deleted(self) -> None:
        states = self.lockstep.Job
        job = self.client.submit(self.cluster.job_file)
        with self.assertRaisesRegex(TimeoutError, job.id):
            self.client.wait(job.id, timeout=0.3)
        self.assertEqual(self.client.pause(job.id).state, states.PAUSED)
        self.assertEqual(self.client.jobs(states=[states.QUEUED]), [])
        self.assertEqual(self.client.resume(job.id).state, states.QUEUED)
        self.client.cancel(job.id)
        with self.assertRaisesRegex(self.lockstep.JobFailedError, "was cancelled") as raised:
            self.client.wait(job.id)
        self.assertEqual(raised.exception.job, self.client.wait(job.id, check=False))
        self.client.delete(job.id)
        self.assert_refused(grpc.StatusCode.NOT_FOUND, job.id, self.client.get, job.id)

    def test_several_jobs_and_a_sweep_are_cancelled_and_awaited(self) -> None:
        client, states = self.client, self.lockstep.Job
        sweep = self.cluster.ask("sweep", self.cluster.job_file, "--vary=training.seed=1,2")
        swept = [job["id"] for job in sweep["jobs"]]
        alone = client.submit(self.cluster.job_file).id
        self.assertEqual([job.id for job in client.jobs(sweep=sweep["id"])], swept)
        with self.assertRaises(TimeoutError):
            client.wait_all(sweep["id"], timeout=0.2)
        self.assert_refused(
            grpc.StatusCode.NOT_FOUND, "sweep-0", client.cancel_all, alone, "sweep-0"
        )
        self.assertEqual(client.get(alone).state, states.QUEUED)
        cancelled = client.cancel_all(alone, sweep["id"], swept[0])
        self.assertEqual([job.id for job in cancelled], [alone, *swept])
        ended = client.wait_all(sweep["id"], alone, check=False)
        self.assertEqual([job.state for job in ended], [states.CANCELLED] * 3)
        with self.assertRaisesRegex(self.lockstep.JobFailedError, swept[0]):
            client.wait_all(sweep["id"], alone)

    def test_it_names_every_unknown_key_as_the_command_does(self) -> None:
        file = self.cluster.shared / "unknown.yaml"
        file.write_text(
            "training: {steps: many, stepz: 1}\n"
            "data: {train: [a, {pth: b}], template_variables: {own: 1}}\n"
            "tuning: {measure_buckets: true}\n"
            "outptu_dir: out\n"
        )
        with self.assertRaises(self.lockstep.JobFileError) as raised:
            self.lockstep.load_job(file)
        said = self.cluster.run("submit", file).stderr.splitlines()
        self.assertEqual(len(said), 4)
        self.assertEqual([f"error: {line}" for line in str(raised.exception).splitlines()], said)
        with self.assertRaisesRegex(self.lockstep.JobFileError, "training.stepz .*\nnaem "):
            self.lockstep.load_job({}, {"training.stepz": 1, "naem": "x"})

    def test_an_error_cannot_drive_a_terminal(self) -> None:
        text = "found '\x1b[2J\u202e'\nin é.jsonl"
        job = importlib.import_module("lockstep.v1.job_pb2").Job(message=text)
        for error in [self.lockstep.RequestError(text), self.lockstep.JobFailedError(job)]:
            self.assertIn("found '\\x1b[2J\\u202e'\nin é.jsonl", str(error))

    def test_refusals_say_why(self) -> None:
        file, codes = self.cluster.job_file, grpc.StatusCode
        self.assert_refused(codes.PERMISSION_DENIED, "reader", self.connect("reader").submit, file)
        negative = {"training.steps": -1}
        self.assert_refused(codes.INVALID_ARGUMENT, "steps", self.client.submit, file, negative)
        self.cluster.kill_coordinator()
        self.assert_refused(codes.UNAVAILABLE, self.cluster.address, self.connect("reader").jobs)
        with self.assertRaisesRegex(self.lockstep.Error, "HOST:PORT"):
            self.lockstep.Client("http://localhost:7420")

    def test_job_files_mean_what_they_mean_to_the_command(self) -> None:
        choose = random.Random(1).choice
        file = self.cluster.shared / "spelled.yaml"
        fixed = {"model.path": "model", "data.sequence_length": "24"}
        for _ in range(10):
            file.write_text(nested_yaml(fixed | {k: choose(v) for k, v in SPELLINGS.items()}))
            with self.subTest(file.read_text()):
                want = self.cluster.ask("submit", file, "--validate-only")["spec"]
                got = self.client.submit(file, validate_only=True).spec
                self.assertEqual(got, ParseDict(want, self.lockstep.JobSpec()))
        for key, values in MISTAKES.items():
            for value in values:
                file.write_text("name: x\n" + nested_yaml({key: value}))
                with self.subTest(key=key, value=value):
                    with self.assertRaises(self.lockstep.JobFileError) as raised:
                        self.lockstep.load_job(file)
                    place_and_key = " ".join(str(raised.exception).split(" ")[:4]).split(" is")[0]
                    self.assert_exits(self.cluster.run("submit", file), 2, place_and_key)

    def test_it_is_built_from_todays_protos(self) -> None:
        fresh = self.cluster.folder / "api.binpb"
        subprocess.run([ROOT / "scripts/describe-api.sh", fresh], check=True)
        kept, made = (
            [
                file
                for file in FileDescriptorSet.FromString(path.read_bytes()).file
                if file.package == "lockstep.v1"
            ]
            for path in [ROOT / "python/api.binpb", fresh]
        )
        self.assertTrue(kept == made, "Run scripts/describe-api.sh.")

    def test_an_override_replaces_its_alternative_and_changes_are_listed(self) -> None:
        first = self.client.submit(self.cluster.job_file, {"training.epochs": 2})
        self.assertFalse(first.spec.training.HasField("steps"))
        later = {"output_dir": self.cluster.shared / "later"}
        second = self.client.submit(self.cluster.job_file, later, after=first.id)
        self.assertEqual(second.after, first.id)
        self.assertEqual([one.subject for one in self.client.changes()], [first.id, second.id])
        self.assertEqual(self.client.usage(), [])

    def test_a_mapping_is_a_job_too(self) -> None:
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(self.cluster.shared)
        load = self.lockstep.load_job
        mapping = yaml.safe_load(self.cluster.job_file.read_text())
        self.assertEqual(load(mapping), load("job.yaml"))
        changed = load(load(mapping), {"data.train": [Path("a"), "b"], "training.steps": None})
        self.assertEqual(changed.data.train[0].path, str(self.cluster.shared / "a"))
        self.assertFalse(changed.training.HasField("steps"))
        self.assertEqual(changed.training.global_batch_size, 7)

    def test_the_manuals_example_runs_and_its_types_check(self) -> None:
        self.cluster.start_agent("a", 2)
        script = self.cluster.shared / "example.py"
        script.write_text(code_blocks("docs/api.md", "python")[0])

        def python(*arguments: str) -> subprocess.CompletedProcess[str]:
            return subprocess.run(
                [sys.executable, *arguments],
                cwd=script.parent,
                env=self.cluster.environment | {"PYTHONPATH": self.site},
                capture_output=True,
                text=True,
            )

        result = python(script.name)
        self.assert_exits(result, 0)
        self.assertTrue(result.stdout.endswith("out/model\n"), result.stdout)
        with script.open("a") as file:
            file.write("lockstep.Client().get('id').step + 'text'\n")
        # The stubs that protoc writes have a bare Mapping.
        mypy = ["-m", "mypy", "--strict", "--allow-any-generics"]
        found = python(*mypy, script.name, f"{self.site}/lockstep").stdout
        self.assertRegex(found, r'^example.py:\d+: .*"int" and "str".*\nFound 1 error')


if __name__ == "__main__":
    main()

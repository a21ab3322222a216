"""TLS, tokens and --allow-path, as an operator and a user meet them."""

import json
import shutil
import subprocess
from pathlib import Path

from cluster import ROOT
from cluster_case import ClusterCase, main


class Access(ClusterCase):
    def setUp(self) -> None:
        super().setUp()
        self.cluster.secure("127.0.0.1")
        self.keys = self.cluster.folder / "keys"

    def test_roles_are_enforced_and_no_secret_shows_anywhere(self) -> None:
        cluster = self.cluster
        self.start("ab")
        secrets = [
            (self.keys / f"{role}.token").read_text().strip()
            for role in ["agent", "reader", "submitter"]
        ]
        for name in ["server.key", "agent.token", "reader.token", "submitter.token"]:
            self.assertEqual((self.keys / name).stat().st_mode & 0o077, 0)
        saved = cluster.folder / "my token.txt"
        saved.write_bytes(f"\ufeff# mine\r\n\r\n {secrets[1]} \r\n".encode())
        job = self.submit_held()["id"]
        self.assert_exits(cluster.run("jobs", "--token-file", saved), 0)
        self.assert_exits(cluster.run("cancel", job, "--token-file", saved), 1, "submitter role")
        self.assert_exits(cluster.run("agent", "--token-file", saved), 1, "agent role")
        self.assert_exits(cluster.run("jobs", "--token-file", ""), 1, "needs a token")
        self.assert_exits(cluster.run("jobs", "--token-file", "", "--ca-file", ""), 1, "--ca-file")
        saved.write_text("0" * 64)
        self.assert_exits(cluster.run("jobs", "--token-file", saved), 1, "does not know this token")
        saved.write_text("\nhunter2\n")
        result = cluster.run("jobs", "--token-file", saved)
        self.assert_exits(result, 2, "my token.txt:2")
        self.assertNotIn("hunter2", result.stderr)
        cluster.run("credentials", cluster.folder / "others", "--host=127.0.0.1")
        self.assert_exits(
            cluster.run("jobs", "--ca-file", cluster.folder / "others/ca.pem"), 1, "--ca-file"
        )
        self.assert_exits(cluster.run("credentials", self.keys, "--host=a"), 1, "exists")

        pids = [cluster.coordinator.pid, cluster.agents["a"].pid, *cluster.workers()]
        shown = [
            Path(f"/proc/{pid}/{part}").read_bytes()
            for pid in pids
            for part in ["cmdline", "environ"]
        ]
        self.faults.release()
        self.assert_recovers(job, restarts=0)
        for command in [["status", job], ["watch", job], ["logs", job], ["nodes"]]:
            shown.append(cluster.run(*command, "--json").stdout.encode())
        for pattern in ["*.log", "state/*"]:
            shown += [path.read_bytes() for path in cluster.folder.glob(pattern)]
        for secret in [*secrets, (self.keys / "server.key").read_text().splitlines()[1]]:
            self.assertFalse(any(secret.encode() in text for text in shown))

    def test_a_path_outside_the_allowed_folder_is_refused_however_it_is_spelled(self) -> None:
        cluster, shared = self.cluster, self.cluster.shared
        decoy = cluster.folder / "shared-decoy"
        shutil.copytree(shared, decoy)
        before = {path: path.stat().st_mtime_ns for path in [decoy, *decoy.rglob("*")]}
        (shared / "door").symlink_to(decoy)
        (shared / "dangling").symlink_to(decoy / "new")
        (shared / "corpus").mkdir()
        (shared / "corpus/a.bin").symlink_to(decoy / "tokens.bin")
        self.start("")
        for setting in [
            f"data.train={decoy}/tokens.bin",
            f"data.train={decoy}/absent.bin",
            f"data.train={shared}/../shared-decoy/tokens.bin",
            f"data.train={shared}/door/tokens.bin",
            f"data.train={shared}/d*r/*.bin",
            f"data.validation={shared}/corpus",
            f"data.tokenizer={shared}/door",
            f"data.chat_template={decoy}/job.yaml",
            f"model.path={shared}/door/model",
            f"output_dir={decoy}/out",
            f"output_dir={shared}/dangling/out",
        ]:
            with self.subTest(setting):
                result = cluster.run("submit", cluster.job_file, "--set", setting)
                self.assert_exits(result, 1, setting.split("=")[0], "--allow-path")

        # Links that appear only after the job was accepted.
        cluster.ask("cancel", cluster.submit())
        shutil.copy(shared / "tokens.bin", shared / "later.bin")
        jobs = [
            cluster.submit(f"data.train={shared}/later.bin", output="reads"),
            cluster.submit(output="writes"),
            cluster.submit(output="metrics"),
        ]
        (shared / "later.bin").unlink()
        (shared / "later.bin").symlink_to(decoy / "tokens.bin")
        (shared / "writes").symlink_to(decoy)
        (shared / "metrics").mkdir()
        (shared / "metrics/.lock").symlink_to(decoy / "job.yaml")
        cluster.start_agent("a", 2)
        for job in jobs:
            self.assert_exits(cluster.run("wait", job), 1, "--allow-path")
        self.assertEqual(
            before, {path: path.stat().st_mtime_ns for path in [decoy, *decoy.rglob("*")]}
        )

        # The token cache lies outside, and is the worker's own.
        text = shutil.copy(ROOT / "LICENSE", shared / "notes.txt")
        job = cluster.submit(
            f"data.train={text}", "data.tokenizer=bytes", "training.steps=2", output="text"
        )
        self.assert_exits(cluster.run("wait", job), 0)

    def test_grpcurl_drives_a_jobs_whole_life_through_reflection(self) -> None:
        if not shutil.which("grpcurl"):
            self.skipTest("grpcurl is not on the PATH")
        cluster = self.cluster
        self.start("ab")

        def grpcurl(*arguments: str, request: object = None) -> str:
            token = (self.keys / "submitter.token").read_text().strip()
            command = ["grpcurl", "-cacert", str(self.keys / "ca.pem"), "-expand-headers"]
            command += ["-H", "authorization: Bearer ${TOKEN}", "-max-time", "90"]
            command += [] if request is None else ["-d", json.dumps(request)]
            environment = cluster.environment | {"TOKEN": token, "NO_PROXY": "*"}
            result = subprocess.run(
                [*command, cluster.address, *arguments],
                capture_output=True,
                text=True,
                env=environment,
            )
            return result.stdout + result.stderr

        def call(method: str, **request: object) -> str:
            return grpcurl(f"lockstep.v1.JobService/{method}", request=request)

        self.assertIn("lockstep.v1.JobService", grpcurl("list"))
        self.assertIn("SERVING", grpcurl("grpc.health.v1.Health/Check"))
        spec = {
            "model": {"path": f"{cluster.shared}/model"},
            "data": {"train": [{"path": f"{cluster.shared}/tokens.bin"}], "sequence_length": 24},
            "training": {"steps": 20},
            "resources": {"workers": 2},
            "output_dir": f"{cluster.shared}/out",
        }
        self.assertNotIn("id", json.loads(call("CreateJob", spec=spec, validate_only=True)))
        self.hold_at(5)
        job = json.loads(call("CreateJob", spec=spec, request_id="r"))["id"]
        self.assertIn(job, call("CreateJob", spec=spec, request_id="r"))
        cluster.await_job(job, lambda now: now["step"] == 5)
        self.assertIn("STOPPING", call("PauseJob", id=job))
        self.release_to_stop()
        cluster.await_job(job, lambda now: now["state"] == "PAUSED")
        self.assertIn(job, call("ListJobs", states=["PAUSED"]))
        self.assertIn("DRAINED", call("DrainNode", name="a"))
        self.assertIn("QUEUED", call("ResumeJob", id=job))
        self.assertIn("READY", call("DrainNode", name="a", undo=True))
        self.assertIn("SUCCEEDED", call("WatchJob", id=job, after_cursor=3))
        self.assertIn("Saved a checkpoint of step 20", call("ReadLogs", id=job))
        self.assertEqual(json.loads(call("GetJob", id=job))["step"], 20)
        self.assertEqual(len(json.loads(call("ListNodes"))["nodes"]), 2)
        self.assertIn("FailedPrecondition", call("CancelJob", id=job))
        self.assertEqual(json.loads(call("DeleteJob", id=job)), {})
        self.assertIn("NotFound", call("GetJob", id=job))


if __name__ == "__main__":
    main()

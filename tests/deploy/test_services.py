"""The units' own commands, with this test in systemd's place."""

import os
import re
import signal
import socket
import struct
import subprocess
import urllib.request

from cluster import ROOT, Cluster
from cluster_case import ClusterCase, main
from sandbox import isolate_or_skip, sandboxed
from units import Unit

JOB = """
model: {preset: tiny}
data: {train: /srv/lockstep/text.md, sequence_length: 16}
training: {steps: 1000000, global_batch_size: 2}
resources: {device: cpu, threads: 1}
output_dir: /srv/lockstep/out
"""


class Service:
    """Started where it can write only what its unit allows, and traced for what that forbids."""

    def __init__(self, role: str, cluster: Cluster) -> None:
        self.unit = Unit(role)
        writable = {path: cluster.folder / role / path[1:] for path in self.unit.writable_folders()}
        for folder in writable.values():
            folder.mkdir(parents=True)
        read_only = {}
        if "/srv/lockstep" in writable:
            writable["/srv/lockstep"] = cluster.shared
        else:
            read_only["/srv/lockstep"] = cluster.shared
        self._trace = writable["/tmp"] / "trace"
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(str(writable["/tmp"] / "notify"))
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._socket.settimeout(90)
        environment = self.unit.environment() | {
            "NOTIFY_SOCKET": "/tmp/notify",
            "WATCHDOG_USEC": "1000000",
        }
        unwatched = ",".join(f"?{name}" for name in self.unit.allowed_system_calls() - {"socket"})
        strace = ["strace", "-f", "--seccomp-bpf", "-o", "/tmp/trace", f"--trace=!{unwatched}"]
        with (cluster.folder / f"{role}.log").open("wb") as log:
            self.process = subprocess.Popen(
                [*sandboxed(environment, writable, read_only), "--unshare-pid", *strace]
                + self.unit.command(),
                stderr=log,
            )
        self.senders: set[int] = set()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._socket.close()

    def await_notice(self, notice: str) -> None:
        while True:
            text, ((_, _, credentials),), _, _ = self._socket.recvmsg(4096, 1024)
            self.senders.add(struct.unpack("3i", credentials)[0])
            if notice in text.decode().splitlines():
                return

    def stop(self) -> int:
        (main_process,) = self.senders
        os.kill(main_process, signal.SIGTERM)
        self.await_notice("STOPPING=1")
        # Its other notices must be taken, or it could block on sending one.
        self._socket.close()
        return self.process.wait(120)

    def forbidden_calls(self) -> set[str]:
        calls = re.findall(r"(?m)^\d+ +(\w+)\((AF_\w+)?", self._trace.read_text())
        assert calls, "strace saw not even a socket"
        return {family or name for name, family in calls} - {*self.unit["RestrictAddressFamilies"]}


class ServicesTest(ClusterCase):
    def start_service(self, role: str) -> Service:
        service = Service(role, self.cluster)
        self.addCleanup(service.close)
        service.await_notice("READY=1")
        service.await_notice("WATCHDOG=1")
        service.await_notice("WATCHDOG=1")
        return service

    def test_they_notify_train_within_their_hardening_and_save_when_stopped(self) -> None:
        cluster = self.cluster
        del cluster.environment["LOCKSTEP_COORDINATOR"]
        (cluster.shared / "text.md").write_bytes((ROOT / "LICENSE").read_bytes())
        cluster.job_file.write_text(JOB)
        # First, since at boot its coordinator may be on a machine that is still down.
        agent = self.start_service("agent")
        coordinator = self.start_service("coordinator")
        text = ROOT / "LICENSE"
        uploaded = [f"--set=data.train={text}", "--set=training.steps=1", "--upload"]
        job = cluster.ask("submit", cluster.job_file, *uploaded)["id"]
        cluster.ask("wait", job)
        download = cluster.run("download", job, "--step=1", "--to", cluster.folder / "fetched")
        self.assert_exits(download, 0)
        job = cluster.ask("submit", cluster.job_file)["id"]
        running = cluster.await_job(job, lambda now: now["step"] >= 3 or now["state"] == "FAILED")
        self.assertEqual(running["state"], "RUNNING", running["message"])
        for port in (7421, 7422):
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as reply:
                self.assertIn(b"lockstep_", reply.read())

        self.assertEqual(agent.stop(), 0)
        stopped = cluster.await_job(job, lambda now: now["state"] == "QUEUED")
        self.assertEqual(stopped["checkpoint_step"], cluster.metrics()[-1]["step"])
        self.assertEqual((stopped["restarts"], len(cluster.checkpoints())), (0, 1))
        self.assertEqual(coordinator.stop(), 0)
        self.assertEqual(agent.forbidden_calls(), set())
        self.assertEqual(coordinator.forbidden_calls(), set())


if __name__ == "__main__":
    isolate_or_skip("bwrap", "strace", "systemd-analyze")
    main()

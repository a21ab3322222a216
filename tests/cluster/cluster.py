"""A real coordinator and real agents in a scratch folder, for tests, soaks and benchmarks."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from faults import Faults
from network import HEAD_ADDRESS, Host

ROOT = Path(__file__).resolve().parents[2]
BINARIES = Path(os.environ.get("LOCKSTEP_BIN", ROOT / "build/bin"))
LOCKSTEP = str(BINARIES / "lockstep")
Json = dict[str, Any]
T = TypeVar("T")

JOB = """
model: {path: model}
data: {train: tokens.bin, sequence_length: 24}
training: {steps: 40, global_batch_size: 7, precision: fp32}
optimizer: {adamw: {learning_rate: 1e-3}}
schedule: {warmup_steps: 0}
resources: {device: cpu, workers: 2, threads: 1}
checkpoint: {every_steps: 10}
output_dir: out
"""


def eventually(condition: Callable[[], T | None], seconds: float = 90, pause: float = 0.03) -> T:
    """The condition's first value that is true."""
    started = time.monotonic()
    while not (value := condition()):
        if time.monotonic() - started > seconds:
            raise TimeoutError("it never came true")
        # A long wait must not take the processor from what it waits for.
        time.sleep(min(5 * pause, max(pause, (time.monotonic() - started) / 10)))
    return value


def status_figure(pid: int, key: str) -> int:
    """A number from /proc/PID/status."""
    return int(re.findall(rf"{key}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def is_asked_to_stop(pid: int) -> bool:
    """A worker leaves SIGTERM pending, and looks for it at each step."""
    pending = re.search(rb"ShdPnd:\s+(\w+)", _read(Path(f"/proc/{pid}/status")))
    return pending is not None and int(pending[1], 16) >> (signal.SIGTERM - 1) & 1 == 1


class Cluster:
    """Jobs live in `shared`. With `networked`, it has TLS and tokens, and takes Hosts."""

    def __init__(self, networked: bool = False) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="lockstep cluster ")).resolve()
        self.shared = self.folder / "shared"
        shutil.copytree(ROOT / "tests/golden/llama", self.shared / "model")
        shutil.copy(ROOT / "tests/golden/tokens.bin", self.shared)
        self.job_file = self.shared / "job.yaml"
        self.job_file.write_text(JOB)
        self.faults = Faults(self.folder / "faults", BINARIES)
        self.environment = {
            key: value for key, value in os.environ.items() if not key.startswith("LOCKSTEP_")
        } | {"LOCKSTEP_CACHE_DIR": str(self.folder / "cache"), "CUDA_VISIBLE_DEVICES": ""}
        # Bound but not listening, it keeps the port ours while the coordinator is down.
        self._port = socket.socket()
        self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port.bind((HEAD_ADDRESS if networked else "127.0.0.1", 0))
        self.address = "{}:{}".format(*self._port.getsockname())
        self.environment["LOCKSTEP_COORDINATOR"] = self.address
        self.flags: list[str] = []
        self.agents: dict[str, subprocess.Popen[bytes]] = {}
        self.hosts: dict[str, Host] = {}
        self._processes: list[subprocess.Popen[bytes]] = []
        if networked:
            self.secure(HEAD_ADDRESS)

    def secure(self, host: str) -> None:
        keys = self.folder / "keys"
        self.run("credentials", keys, "--host", host).check_returncode()
        self.flags += ["--credentials", str(keys), "--allow-path", str(self.shared)]
        self.environment["LOCKSTEP_CA_FILE"] = str(keys / "ca.pem")
        self.environment["LOCKSTEP_TOKEN_FILE"] = str(keys / "submitter.token")

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.wait()
        for pid in self.workers():
            self.signal(pid, signal.SIGKILL)
        for host in self.hosts.values():
            host.close()
        self._port.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def spawn(
        self,
        log: str,
        *arguments: object,
        prefix: Sequence[str] = (),
        environment: dict[str, str] | None = None,
        program: str = LOCKSTEP,
    ) -> subprocess.Popen[bytes]:
        """`lockstep` in the background, open to faults, with its output in log(`log`)."""
        with (self.folder / f"{log}.log").open("ab") as output:
            process = subprocess.Popen(
                # With it, nothing is left if the test itself is killed.
                [*prefix, "setpriv", "--pdeathsig=KILL", program, *map(str, arguments)],
                stdout=output,
                stderr=output,
                env=self.environment | self.faults.environment | (environment or {}),
            )
        self._processes.append(process)
        return process

    def log(self, name: str) -> str:
        return (self.folder / f"{name}.log").read_text(errors="replace")

    def start_coordinator(self) -> None:
        """On the same port and state each time."""
        (self.folder / "coordinator.log").touch()
        seen = len(self.log("coordinator"))
        state = ["--state-dir", self.folder / "state", "--listen", self.address]
        self.coordinator = self.spawn("coordinator", "coordinator", *state, *self.flags)
        eventually(lambda: "Listening on" in self.log("coordinator")[seen:])

    def kill_coordinator(self) -> None:
        self.coordinator.kill()
        self.coordinator.wait()

    def start_agent(
        self,
        name: str,
        slots: int = 1,
        *flags: object,
        prefix: Sequence[str] = (),
        environment: dict[str, str] | None = None,
        program: str = LOCKSTEP,
    ) -> None:
        if "LOCKSTEP_TOKEN_FILE" in self.environment:
            flags += ("--token-file", self.folder / "keys/agent.token")
        if name in self.hosts:
            prefix = [*self.hosts[name].prefix, *prefix]
        log = self.folder / f"agent-{name}.log"
        log.touch()
        seen = len(self.log(log.stem))
        arguments = ["agent", "--name", name, "--cpu-slots", slots, *flags]
        self.agents[name] = self.spawn(
            log.stem, *arguments, prefix=prefix, environment=environment, program=program
        )
        eventually(lambda: "Joined" in self.log(log.stem)[seen:])

    def kill_agent(self, name: str) -> None:
        self.agents[name].kill()
        self.agents[name].wait()

    def run(self, *arguments: object) -> subprocess.CompletedProcess[str]:
        command = [LOCKSTEP, *map(str, arguments)]
        return subprocess.run(
            command, capture_output=True, text=True, env=self.environment, timeout=200
        )

    def ask(self, *arguments: object) -> Json:
        result = self.run(*arguments, "--json")
        if result.returncode != 0:
            raise RuntimeError(f"lockstep {arguments}: {result.stderr}")
        answer: Json = json.loads(result.stdout)
        return answer

    def job_arguments(self, *settings: str, output: str = "out") -> list[str]:
        folder = output if output.startswith("s3://") else self.shared / output
        settings += (f"output_dir={folder}",)
        return [str(self.job_file), *(f"--set={setting}" for setting in settings)]

    def submit(self, *settings: str, output: str = "out") -> str:
        return str(self.ask("submit", *self.job_arguments(*settings, output=output))["id"])

    def await_job(self, job: str, condition: Callable[[Json], object]) -> Json:
        return eventually(lambda: now if condition(now := self.ask("status", job)) else None)

    def node(self, name: str) -> Json:
        nodes: list[Json] = self.ask("nodes", "--all")["nodes"]
        return next(node for node in nodes if node["name"] == name)

    def metrics(self, output: str = "out") -> list[Json]:
        path = self.shared / output / "metrics.jsonl"
        return [json.loads(line) for line in _read(path).split(b"\n")[:-1]]

    def weights(self, output: str = "out") -> bytes:
        return (self.shared / output / "model/model.safetensors").read_bytes()

    def checkpoints(self, output: str = "out") -> list[str]:
        folder = self.shared / output / "checkpoints"
        return sorted(str(m.parent.relative_to(folder)) for m in folder.glob("*/*/manifest.json"))

    def workers(self) -> list[int]:
        """The living workers that this cluster's agents started, orphans included."""
        ours = f"LOCKSTEP_CACHE_DIR={self.folder / 'cache'}\0".encode()
        return [
            int(process.name)
            for process in Path("/proc").glob("[0-9]*")
            if b"lockstep-worker" in _read(process / "cmdline")
            and ours in _read(process / "environ")
        ]

    def signal(self, pid: int, number: int) -> bool:
        """Signals a worker, if that is what `pid` still is."""
        with contextlib.suppress(ProcessLookupError):
            if pid in self.workers():
                os.kill(pid, number)
                return True
        return False


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""

"""Several hosts on one machine, inside namespaces of this process's own."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

HEAD_ADDRESS = "10.77.0.1"
_UNSHARE = ("unshare", "--user", "--map-root-user", "--net", "--mount")


def _run(command: str, prefix: list[str] | None = None) -> None:
    subprocess.run([*(prefix or []), *command.split()], check=True)


def enter_namespaces(unshare: Sequence[str] = _UNSHARE) -> bool:
    """Starts this program again in private namespaces. False if the system allows none."""
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    if os.environ.get("LOCKSTEP_TEST_ISOLATED"):
        _run("ip link set lo up")
        _run("ip link add name hub type bridge")
        _run(f"ip address add {HEAD_ADDRESS}/24 dev hub")
        # A bridge otherwise changes its address as hosts come and go.
        _run("ip link set hub address 02:00:00:00:00:01 up")
        return True
    probe = "ip link add name hub type bridge && ip link add name near type veth peer name far"
    if not shutil.which("unshare"):
        return False
    if subprocess.run([*unshare, "sh", "-c", probe], capture_output=True).returncode != 0:
        return False
    os.environ["LOCKSTEP_TEST_ISOLATED"] = "1"
    os.execvp(unshare[0], [*unshare, sys.executable, "-B", *sys.argv])


class Host:
    """A network namespace with a link to the head's bridge."""

    _count = 0

    def __init__(self) -> None:
        Host._count += 1
        self._link = f"link{Host._count}"
        self.address = f"10.77.0.{Host._count + 1}"
        # It keeps the namespace alive, and ends when we do.
        self._holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        theirs = Path(f"/proc/{self._holder.pid}/ns/net")
        while theirs.readlink() == Path("/proc/self/ns/net").readlink():
            time.sleep(0.002)
        self.prefix = ["nsenter", f"--net={theirs}"]
        _run(f"ip link add name {self._link} type veth peer name eth netns {self._holder.pid}")
        _run(f"ip link set {self._link} master hub up")
        _run("ip link set lo up", self.prefix)
        _run(f"ip address add {self.address}/24 dev eth", self.prefix)
        _run("ip link set eth up", self.prefix)

    def cut(self) -> None:
        _run(f"ip link set {self._link} down")

    def heal(self) -> None:
        _run(f"ip link set {self._link} up")

    def limit(self, rate: str) -> None:
        """Shapes what it sends, to a rate such as "10mbit"."""
        _run(f"tc qdisc replace dev eth root tbf rate {rate} burst 16kb latency 2s", self.prefix)

    def isolate(self) -> None:
        """Parts it from other isolated hosts, but not from the head."""
        _run(f"ip link set {self._link} type bridge_slave isolated on")

    def rejoin(self) -> None:
        _run(f"ip link set {self._link} type bridge_slave isolated off")

    def close(self) -> None:
        self._holder.communicate()

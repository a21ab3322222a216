"""Times an upload and a download over loopback, beside a plain copy of the same file.

Usage: PYTHONPATH=tests/cluster python3 -B bench/transfer.py [--megabytes 2000] [--rounds 3] [--tls]

The plain copy reads a file, sends it over TCP, writes it and syncs it, a MiB at a time. A command
is timed whole, so an upload includes reading the file for its checksum. Meanwhile `status` runs
five times a second. It exits with 1 if a ratio is under 0.5, or a side holds 100 MiB.
"""

import argparse
import hashlib
import os
import shutil
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections import defaultdict
from pathlib import Path

from cluster import LOCKSTEP, Cluster, status_figure

MIB = 1 << 20
SETTINGS = ["training.steps=1", "resources.workers=1"]


def write_random(path: Path, size: int) -> str:
    """Returns its SHA-256, which is new each time."""
    block, digest = os.urandom(MIB), hashlib.sha256()
    with path.open("wb") as file:
        for offset in range(0, size, MIB):
            file.write(piece := block[: size - offset])
            digest.update(piece)
        os.fsync(file.fileno())
    return digest.hexdigest()


def settle() -> None:
    """A virtual machine hands freed pages back to its host, which slows their next use."""
    os.sync()
    time.sleep(10)


def time_plain_copy(source: Path, target: Path) -> float:
    def send(address: tuple[str, int]) -> None:
        with socket.create_connection(address) as peer, source.open("rb", 0) as file:
            piece = memoryview(bytearray(MIB))
            while size := file.readinto(piece):
                peer.sendall(piece[:size])

    started = time.monotonic()
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=send, args=[server.getsockname()]).start()
        with server.accept()[0] as peer, target.open("wb") as file:
            piece = memoryview(bytearray(MIB))
            while size := peer.recv_into(piece, MIB, socket.MSG_WAITALL):
                file.write(piece[:size])
            file.flush()
            os.fsync(file.fileno())
    seconds = time.monotonic() - started
    target.unlink()
    return seconds


def time_status(cluster: Cluster, job: str) -> float:
    started = time.monotonic()
    cluster.ask("status", job)
    return time.monotonic() - started


def measure(cluster: Cluster, job: str, *arguments: object) -> tuple[float, float, list[float]]:
    """The command's seconds and peak MiB, and the seconds of each `status` meanwhile."""
    waits: list[float] = []
    done = threading.Event()

    def ask() -> None:
        while not done.wait(0.2):
            waits.append(time_status(cluster, job))

    (asker := threading.Thread(target=ask)).start()
    started = time.monotonic()
    command = [LOCKSTEP, *map(str, arguments)]
    process = subprocess.Popen(command, env=cluster.environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.monotonic() - started
    done.set()
    asker.join()
    if status != 0:
        sys.exit(f"lockstep {arguments[0]} failed.")
    return seconds, usage.ru_maxrss / 1024, waits


def run(cluster: Cluster, size: int, rounds: int) -> bool:
    cluster.faults.environment.clear()
    cluster.start_coordinator()
    cluster.start_agent("a")
    submit = ["submit", *cluster.job_arguments(*SETTINGS), "--upload"]
    job = cluster.ask(*submit)["id"]
    cluster.ask("wait", job)
    idle = statistics.median(time_status(cluster, job) for _ in range(5))
    # A large file joins the model and its export, which saves training one of that size.
    exported = Path(cluster.ask("status", job)["model_dir"])
    sums = (exported / "lockstep/SHA256SUMS").read_text()
    large, fetched = cluster.shared / "model/large", cluster.folder / "fetched"
    commands = {
        "upload": [*submit, "--validate-only"],
        "download": ["download", job, "--to", fetched],
    }
    seconds, peaks, waits = defaultdict(list), defaultdict(list), []
    for _ in range(rounds):
        digest = write_random(large, size)
        (exported / "large").unlink(missing_ok=True)
        os.link(large, exported / "large")
        (exported / "lockstep/SHA256SUMS").write_text(f"{sums}{digest}  large\n")
        settle()
        seconds["plain copy"].append(time_plain_copy(large, cluster.folder / "copy"))
        for name, command in commands.items():
            settle()
            took, peak, statuses = measure(cluster, job, *command)
            seconds[name].append(took)
            peaks[name].append(peak)
            waits += statuses
        shutil.rmtree(fetched)
        for stored in cluster.folder.glob("state/*/*/inputs/*/model/large"):
            stored.unlink()

    plain = statistics.median(seconds["plain copy"])
    coordinator_peak = status_figure(cluster.coordinator.pid, "VmHWM") / 1024
    passed = coordinator_peak < 100
    print(f"plain copy  {size / plain / 1e6:6.0f} MB/s")
    for name in commands:
        took, peak = statistics.median(seconds[name]), max(peaks[name])
        print(f"{name:10}  {size / took / 1e6:6.0f} MB/s  {plain / took:.2f} of it  {peak:.0f} MiB")
        passed &= plain / took >= 0.5 and peak < 100
    print(f"The coordinator held at most {coordinator_peak:.0f} MiB.")
    if waits:
        print(
            f"status took {1e3 * statistics.median(waits):.0f} ms, and at most "
            f"{1e3 * max(waits):.0f}; {1e3 * idle:.0f} ms with no transfer."
        )
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tls", action="store_true", help="the plain copy stays without it")
    options = parser.parse_args()
    cluster = Cluster()
    try:
        if options.tls:
            cluster.secure("127.0.0.1")
        passed = run(cluster, options.megabytes * 10**6, options.rounds)
    finally:
        cluster.close()
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()

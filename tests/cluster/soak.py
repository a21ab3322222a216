"""Injects seeded faults into running jobs, and then holds each to an undisturbed run.

Only a job whose files were disturbed may fail, and it must then name one of those.
"""

import argparse
import collections
import random
import signal
import sys
import time
from collections.abc import Callable

from cluster import Cluster, Json, eventually
from file_faults import FILE_FAULTS, JobFiles
from network import Host, enter_namespaces

LEASE_SECONDS = 2
HANG_SECONDS = 2
NODES = "abc"
# Jobs take these in turn. Two run at a time, on the cluster's six slots.
LAYOUTS = [
    ["resources.workers=3", "tuning.sharding=optimizer", "training.precision=bf16"],
    ["resources.workers=2", "tuning.sharding=none", "training.precision=fp32"],
    ["resources.workers=3", "tuning.sharding=gradients", "training.precision=fp16"],
    ["resources.workers=2", "tuning.sharding=none", "model={lora: {rank: 4}, quantize: nf4}"],
    [
        "resources.workers=3",
        "tuning.sharding=weights",
        "training.precision=bf16",
        "optimizer.state=compact",
    ],
]


class Soak:
    def __init__(self, seed: int, steps: int, networked: bool) -> None:
        self.random = random.Random(seed)
        self.cluster = Cluster(networked)
        self.common = [f"training.steps={steps}", "checkpoint={every_steps: 5, keep: 1}"]
        self.steps = steps
        self.jobs: dict[str, JobFiles] = {}
        self.file_faults: collections.Counter[str] = collections.Counter()
        self.kinds: list[Callable[[Json], None]] = [
            self.kill_worker,
            self.stop_worker,
            self.kill_agent,
            self.stop_agent,
            self.kill_coordinator,
            self.stop_coordinator,
            self.kill_in_checkpoint,
            self.preempt,
            self.damage_cache,
            *[self.disturb_files] * 4,
        ]
        if networked:
            self.kinds.append(self.partition)
            self.cluster.hosts = {name: Host() for name in NODES}

    def run(self, faults: int) -> None:
        self.cluster.flags += [f"--lease-seconds={LEASE_SECONDS}", f"--hang-seconds={HANG_SECONDS}"]
        self.cluster.start_coordinator()
        for name in NODES:
            self.cluster.start_agent(name, 2)
        self.inject(faults)
        self.judge()

    def inject(self, faults: int) -> None:
        counts: collections.Counter[str] = collections.Counter()
        deck: list[Callable[[Json], None]] = []
        for number in range(1, faults + 1):
            deck = deck or self.random.sample(self.kinds, len(self.kinds))
            fault = deck.pop()
            job = eventually(self.find_victim, pause=0.1)
            print(f"{number}: {fault.__name__} at step {job['step']} of {job['id']}", flush=True)
            fault(job)
            counts[fault.__name__] += 1
        print(dict(counts), dict(self.file_faults))

    def close(self) -> None:
        self.cluster.close()

    def settings(self, index: int, files: JobFiles) -> list[str]:
        return self.common + LAYOUTS[index % len(LAYOUTS)] + files.settings()

    def output_of(self, files: JobFiles) -> str:
        return files.output.name

    def lift_quarantines(self) -> None:
        """Faults come so thick here that sound nodes would be taken out of service."""
        for node in self.cluster.ask("nodes")["nodes"]:
            if node["state"] == "QUARANTINED":
                self.cluster.ask("drain", node["name"], "--undo")

    def find_victim(self) -> Json | None:
        """A running job, while it keeps two going."""
        self.lift_quarantines()
        live = self.cluster.ask("jobs", "--state=queued,running,stopping")["jobs"]
        if len(live) < 2:
            index = len(self.jobs)
            files = JobFiles(self.cluster.shared, f"job{index}")
            job = self.cluster.submit(*self.settings(index, files), output=self.output_of(files))
            self.jobs[job] = files
        workers = self.cluster.workers()
        whole = [
            job
            for job in live
            if job["state"] == "RUNNING" and all(w["pid"] in workers for w in job["workers"])
        ]
        return self.random.choice(whole) if whole else None

    def outage(self) -> None:
        """Lasts less than a lease as often as more."""
        time.sleep(self.random.uniform(0, 2 * LEASE_SECONDS))

    def any_worker(self, job: Json) -> Json:
        worker: Json = self.random.choice(job["workers"])
        return worker

    def kill_worker(self, job: Json) -> None:
        self.cluster.signal(self.any_worker(job)["pid"], signal.SIGKILL)

    def stop_worker(self, job: Json) -> None:
        pid = self.any_worker(job)["pid"]
        self.cluster.signal(pid, signal.SIGSTOP)
        eventually(lambda: pid not in self.cluster.workers())

    def kill_agent(self, job: Json) -> None:
        node = self.any_worker(job)["node"]
        self.cluster.kill_agent(node)
        self.outage()
        self.cluster.start_agent(node, 2)

    def stop_agent(self, job: Json) -> None:
        agent = self.cluster.agents[self.any_worker(job)["node"]]
        agent.send_signal(signal.SIGSTOP)
        self.outage()
        agent.send_signal(signal.SIGCONT)

    def kill_coordinator(self, _: Json) -> None:
        self.cluster.kill_coordinator()
        self.outage()
        self.cluster.start_coordinator()

    def stop_coordinator(self, _: Json) -> None:
        self.cluster.coordinator.send_signal(signal.SIGSTOP)
        self.outage()
        self.cluster.coordinator.send_signal(signal.SIGCONT)

    def kill_in_checkpoint(self, _: Json) -> None:
        call = self.random.choice(["write", "sync", "rename", "remove"])
        action = self.random.choice(["kill", "kill-after"])
        file = (
            self.random.choice(["/rank-0000", "/manifest.json"]) if call != "remove" else "/step-"
        )
        self.cluster.faults.release()
        self.cluster.faults.arm("lockstep-worker", call, file, action)
        eventually(lambda: self.cluster.faults.fired() or (self.find_victim() and None), pause=0.1)

    def partition(self, job: Json) -> None:
        host = self.cluster.hosts[self.any_worker(job)["node"]]
        host.cut()
        self.outage()
        host.heal()

    def preempt(self, job: Json) -> None:
        """A stop with a save, which may fall in a validation."""
        for command in ("pause", "resume"):
            self.cluster.run(command, job["id"])

    def damage_cache(self, _: Json) -> None:
        for entry in (self.cluster.folder / "cache").glob("tokens/v*[0-9a-f]"):
            entry.write_bytes(b"")

    def find_job_under_way(self) -> Json | None:
        """One that has read its inputs, and that is frozen well before its end."""
        job = self.find_victim()
        if job is None or job["step"] == 0 or self.jobs[job["id"]].disturbed:
            return None
        pid = job["workers"][0]["pid"]
        if not self.cluster.signal(pid, signal.SIGSTOP):
            return None
        if len(self.cluster.metrics(self.jobs[job["id"]].output.name)) < self.steps - 10:
            return job
        self.cluster.signal(pid, signal.SIGCONT)
        return None

    def disturb_files(self, _: Json) -> None:
        job = eventually(self.find_job_under_way, pause=0.1)
        files = self.jobs[job["id"]]
        fault = self.random.choice(FILE_FAULTS)
        self.file_faults[fault.__name__] += 1
        files.disturbed.append(fault(files, self.random))
        print(f"    {fault.__name__} of {job['id']}: {files.disturbed[-1].name}", flush=True)
        # What a running job does not need again, a restart does.
        after = self.random.choice([signal.SIGCONT, signal.SIGKILL])
        self.cluster.signal(job["workers"][0]["pid"], after)

    def results(self, output: str) -> object:
        model = self.cluster.shared / output / "model"
        return (
            [
                (m["step"], m["loss"], m.get("validation_loss"))
                for m in self.cluster.metrics(output)
            ],
            {path.name: path.read_bytes() for path in model.iterdir() if path.is_file()},
        )

    def judge(self) -> None:
        cluster = self.cluster
        for job in self.jobs:
            while cluster.ask("status", job)["state"] in ("QUEUED", "RUNNING", "STOPPING"):
                self.lift_quarantines()
                time.sleep(0.2)
        eventually(lambda: not cluster.workers())
        # The last fault may have quarantined a node, which then offers no slots.
        self.lift_quarantines()
        eventually(lambda: [n["free_cpu_slots"] for n in cluster.ask("nodes")["nodes"]] == [2] * 3)
        undisturbed = []
        for index in range(min(len(LAYOUTS), len(self.jobs))):
            name = f"undisturbed{index}"
            settings = self.settings(index, JobFiles(cluster.shared, name))
            cluster.run("run", *cluster.job_arguments(*settings, output=name)).check_returncode()
            undisturbed.append(self.results(name))
        restarts = failed = 0
        for index, (job, files) in enumerate(self.jobs.items()):
            ended = cluster.ask("status", job)
            restarts += ended["restarts"]
            if ended["state"] == "SUCCEEDED":
                got = self.results(self.output_of(files))
                assert got == undisturbed[index % len(LAYOUTS)], f"{job}: other results"
            else:
                failed += 1
                named = any(str(path) in ended["message"] for path in files.disturbed)
                assert named, f"{job}: {ended['message']} (disturbed: {files.disturbed})"
        print(
            f"Of {len(self.jobs)} jobs, {failed} failed naming a file that was disturbed. The rest "
            f"ended, after {restarts} restarts in all, with the models, losses and validation "
            "losses of undisturbed runs, bit for bit. No worker or slot is left over."
        )


def main(kind: type[Soak] = Soak) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=240)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--steps", type=int, default=400, help="of each job")
    arguments = parser.parse_args()
    networked = enter_namespaces()
    if not networked:
        print("This system allows no user namespaces, so there will be no partitions.")
    soak = kind(arguments.seed, arguments.steps, networked)
    try:
        soak.run(arguments.faults)
    except BaseException:
        for log in sorted(soak.cluster.folder.glob("*.log")):
            print(f"--- {log.name}\n{soak.cluster.log(log.stem)[-8000:]}", file=sys.stderr)
        raise
    finally:
        soak.close()


if __name__ == "__main__":
    main()

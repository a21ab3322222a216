"""Debian's Slurm, with two nodes in namespaces, runs deploy/slurm/train.sbatch."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "cluster"))

from cluster import BINARIES, ROOT, eventually, status_figure
from cluster_case import ClusterCase, main
from named_hosts import HEAD_NAME, named_hosts, on_host
from network import enter_namespaces

NODES = ["node1", "node2"]
# Nothing outside the namespaces can reach it, so it needs no munge.
CONFIG = """
ClusterName=check
SlurmctldHost={head}
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmdParameters=config_overrides
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
NodeName={nodes} CPUs=1 RealMemory=1000
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


class Slurm(ClusterCase):
    def setUp(self) -> None:
        super().setUp()
        cluster = self.cluster
        self.enterContext(named_hosts(cluster, NODES))
        subprocess.run(["hostname", HEAD_NAME], check=True)
        # Slurm's own paths may have no spaces.
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/run"], check=True)
        folder = Path("/run")
        config = CONFIG.format(head=HEAD_NAME, nodes=",".join(NODES), folder=folder)
        (folder / "slurm.conf").write_text(config)
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        cluster.environment |= {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PATH": f"{BINARIES}:{os.environ['PATH']}",
        }
        cluster.spawn("slurmctld", "-D", program="slurmctld")
        for node in NODES:
            cluster.spawn(node, "-D", "-N", node, program="slurmd", prefix=on_host(cluster, node))
        eventually(lambda: self.slurm("sinfo", "-h", "-p", "usual", "-o", "%t") == "idle")
        cluster.job_file.write_text(cluster.job_file.read_text().replace("workers: 2,", ""))

    def slurm(self, *command: str) -> str:
        cluster = self.cluster
        return subprocess.run(
            command,
            cwd=cluster.shared,
            env=cluster.environment | self.faults.environment,
            stdout=subprocess.PIPE,
            text=True,
        ).stdout.strip()

    def shown(self, job: str) -> str:
        return self.slurm("scontrol", "show", "job", job)

    def sbatch_slowed(self) -> str:
        """The example, less the GPUs that these nodes lack, with steps of 3 seconds."""
        lines = (ROOT / "deploy/slurm/train.sbatch").read_text().splitlines(keepends=True)
        script = self.cluster.shared / "train.sbatch"
        script.write_text("".join(line for line in lines if "--gpus-per-node" not in line))
        self.faults.arm("rank=0", "write", "metrics.jsonl", "delay 3000000", always=True)
        output = f"--output={self.cluster.folder / 'sbatch.log'}"
        arguments = self.cluster.job_arguments()
        job = self.slurm("sbatch", "--parsable", output, script.name, *arguments)
        eventually(self.cluster.metrics)
        return job

    def assert_saves_and_resumes(self, job: str) -> None:
        cluster = self.cluster
        eventually(lambda: "Stopping after this step" in cluster.log("sbatch"), seconds=120)
        eventually(lambda: "JobState=PENDING" in self.shown(job))
        self.faults.disarm()
        stopped_at = len(cluster.metrics())
        self.assertLess(stopped_at, 30)
        self.assertIn(f"step-{stopped_at:08}", cluster.checkpoints()[-1])
        # A requeued job would otherwise wait for two minutes. Within the second in which its
        # credential was revoked, a node refuses it.
        self.slurm("scontrol", "update", f"JobId={job}", "StartTime=now+3", "TimeLimit=60")
        eventually(lambda: "JobState=COMPLETED" in self.shown(job), seconds=200, pause=0.2)
        self.assertIn("Restarts=1", self.shown(job))
        self.assertEqual({line["workers"] for line in cluster.metrics()}, {2})
        self.assert_like_undisturbed("resources.workers=2")
        self.assertEqual(list(cluster.shared.glob(".lockstep-*")), [])

    def test_a_job_goes_on_past_its_time_limit(self) -> None:
        job = self.sbatch_slowed()
        self.slurm("scontrol", "update", f"JobId={job}", "TimeLimit=4")
        self.assert_saves_and_resumes(job)

    def test_a_job_goes_on_after_preemption(self) -> None:
        job = self.sbatch_slowed()
        urgent = ["--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null"]
        self.slurm("sbatch", *urgent, "--wrap=true")
        self.assert_saves_and_resumes(job)

    def test_a_job_that_loses_a_task_gives_up_its_allocation(self) -> None:
        job = self.sbatch_slowed()
        ours = f"SLURMD_NODENAME={NODES[1]}\0".encode()
        for pid in self.cluster.workers():
            with contextlib.suppress(OSError):
                if ours in Path(f"/proc/{pid}/environ").read_bytes():
                    os.kill(status_figure(pid, "PPid"), signal.SIGKILL)
        eventually(lambda: "JobState=FAILED" in self.shown(job), pause=0.2)
        self.assertIn("has lost 1 node", self.cluster.log("sbatch"))


if __name__ == "__main__":
    if os.geteuid() != 0:
        sys.exit("Slurm's daemons need root.")
    enter_namespaces(["unshare", "--net", "--mount", "--uts"])
    main()

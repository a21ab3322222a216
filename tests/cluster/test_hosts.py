"""Nodes with network namespaces and mounts of their own, under TLS and tokens."""

import subprocess
import sys

from cluster import eventually
from cluster_case import SKIPPED, ClusterCase, main
from network import Host, enter_namespaces


def seeing(real: object, at: object) -> list[str]:
    """A prefix under which a program finds `real` at the path `at`."""
    script = 'mount --bind "$1" "$2" && shift 2 && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", script, "sh", str(real), str(at)]


class Hosts(ClusterCase):
    networked = True

    def add_hosts(self, names: str) -> None:
        self.cluster.hosts |= {name: Host() for name in names}

    def test_a_job_over_three_namespaces_survives_a_partition(self) -> None:
        self.add_hosts("abc")
        self.start("abc", "--lease-seconds=3")
        job = self.submit_held("resources.workers=3")
        self.assertEqual(len({self.cluster.node(name)["address"] for name in "abc"}), 3)
        self.cluster.hosts["c"].cut()
        self.faults.release()
        self.cluster.await_job(job["id"], lambda now: now["state"] == "QUEUED")
        self.cluster.hosts["c"].heal()
        ended = self.assert_recovers(job["id"], "resources.workers=3", restarts=1)
        self.assert_blames(ended, 2, "c", "was lost")

    def test_a_gang_over_two_hosts_is_refused_if_one_listens_on_loopback(self) -> None:
        self.add_hosts("b")
        self.start("b")
        self.cluster.start_agent("a", 1, "--advertise-address", "127.0.0.1")
        result = self.cluster.run("watch", self.cluster.submit())
        self.assert_exits(result, 1, "several machines", "127.0.0.1", "--advertise-address")
        self.assertNotIn("Restarting", result.stderr + result.stdout)

    def test_workers_that_lose_only_each_other_are_restarted(self) -> None:
        self.add_hosts("ab")
        self.start("ab", "--hang-seconds=3")
        job = self.submit_held()
        for host in self.cluster.hosts.values():
            host.isolate()
        self.faults.release()
        self.cluster.ask("drain", "b")  # Or it would start again at once, still parted.
        waiting = self.cluster.await_job(job["id"], lambda now: now["state"] == "QUEUED")
        self.assertIn("hung", waiting["failures"][0]["message"])
        self.cluster.hosts["a"].rejoin()
        self.cluster.ask("drain", "b", "--undo")
        self.assert_recovers(job["id"], restarts=1)

    def test_a_stale_gang_neither_publishes_nor_prunes_nor_adds_metrics(self) -> None:
        cluster = self.cluster
        self.add_hosts("ab")
        self.start("a", "--lease-seconds=3", slots=2)
        job = self.submit_held("checkpoint.keep=1")
        cluster.start_agent("b", 2)
        cluster.hosts["a"].cut()
        self.assert_exits(cluster.run("wait", job["id"]), 0)
        self.assertEqual(sorted(cluster.workers()), [worker["pid"] for worker in job["workers"]])
        self.faults.release()
        eventually(lambda: not cluster.workers())
        eventually(lambda: "taken over by a later start" in cluster.log("agent-a"))
        self.assertEqual(cluster.checkpoints(), ["attempt-0002/step-00000040"])
        cluster.hosts["a"].heal()
        eventually(lambda: cluster.node("a")["state"] == "READY")
        self.assert_recovers(job["id"], restarts=1)

    def test_a_stale_gang_is_killed_when_its_node_returns(self) -> None:
        cluster = self.cluster
        self.add_hosts("ab")
        self.start("a", "--lease-seconds=3", slots=2)
        job = self.submit_held()
        cluster.start_agent("b", 2)
        cluster.hosts["a"].cut()
        self.assert_exits(cluster.run("wait", job["id"]), 0)
        self.assertEqual(len(cluster.workers()), 2)
        cluster.hosts["a"].heal()
        self.assert_recovers(job["id"], restarts=1)

    def test_an_output_folder_that_is_not_shared_is_found_before_step_1(self) -> None:
        self.start("a", "--hang-seconds=2")
        (self.cluster.shared / "out").mkdir()
        (self.cluster.shared / "local").mkdir()
        view = seeing(self.cluster.shared / "local", self.cluster.shared / "out")
        self.cluster.start_agent("b", prefix=view)
        result = self.cluster.run("wait", self.cluster.submit())
        self.assert_exits(result, 1, "Rank 1 on b", "storage that all nodes share")
        self.assertEqual(self.cluster.metrics(), [])

    def test_a_node_that_sees_other_data_is_found_before_step_1(self) -> None:
        self.start("a")
        tokens, other = self.cluster.shared / "tokens.bin", self.cluster.folder / "other.bin"
        other.write_bytes(tokens.read_bytes()[:-4] + bytes([1, 0, 2, 0]))
        self.cluster.start_agent("b", prefix=seeing(other, tokens))
        result = self.cluster.run("wait", self.cluster.submit())
        self.assert_exits(result, 1, "Rank 1 on b", "inputs differ", str(tokens))
        self.assertEqual(self.cluster.metrics(), [])

    def test_a_full_disk_keeps_the_last_good_checkpoint_and_says_so(self) -> None:
        out = self.cluster.shared / "out"
        out.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "none", out], check=True)
        self.addCleanup(lambda: subprocess.run(["umount", "--lazy", out]))
        self.start("ab")
        job = self.submit_held("checkpoint.keep=1", step=20)["id"]
        with self.assertRaises(OSError):
            (out / "ballast").write_bytes(bytes(8 << 20))
        self.faults.release()
        result = self.cluster.run("watch", job)
        self.assert_exits(
            result, 1, "step 20 was not saved", "No space left", "Earlier ones are kept"
        )
        self.assertEqual(self.cluster.checkpoints(), ["attempt-0001/step-00000010"])
        (out / "ballast").unlink()
        self.assert_recovers(self.cluster.submit(), restarts=0)

    def test_a_disk_that_is_too_small_is_found_before_the_first_step(self) -> None:
        cluster, out = self.cluster, self.cluster.shared / "out"
        lora = ["model.lora={rank: 1, targets: [q_proj]}", "training.steps=2"]
        out.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=80k", "none", out], check=True)
        self.addCleanup(lambda: subprocess.run(["umount", "--lazy", out]))
        result = cluster.run("run", *cluster.job_arguments(*lora))
        self.assert_exits(result, 1, "free, but the job needs", "export.merged")
        self.assertEqual(cluster.metrics(), [])
        result = cluster.run("run", *cluster.job_arguments(*lora, "export.merged=false"))
        self.assert_exits(result, 0)
        self.assertTrue((out / "adapter/adapter_model.safetensors").exists())


if __name__ == "__main__":
    if not enter_namespaces():
        print("Skipped: this system allows no user namespaces, or lacks iproute2.")
        sys.exit(SKIPPED)
    main()

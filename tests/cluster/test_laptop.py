"""A user, a coordinator and two nodes, in network and mount namespaces of their own."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

from cluster import BINARIES, LOCKSTEP, eventually
from cluster_case import SKIPPED, ClusterCase, main
from faults import Faults
from network import HEAD_ADDRESS, Host, enter_namespaces
from object_store import ObjectStore
from test_hosts import seeing

SETTINGS = ["data={tokenizer: bytes, chat_template: plain, sequence_length: 32}"]
SETTINGS += ["training.steps=12", "checkpoint.every_steps=4"]


class Laptop(ClusterCase):
    networked = True

    def setUp(self) -> None:
        super().setUp()
        cluster = self.cluster
        cluster.hosts |= {name: Host() for name in ("a", "b", "laptop")}
        for user in ("ann", "bob"):
            cluster.run("credentials", cluster.folder / "keys", "--add-user", user)
        turns = [[("user", f"{i}+1"), ("assistant", str(i + 1))] for i in range(50)]
        chats = ({"messages": [{"role": r, "content": c} for r, c in chat]} for chat in turns)
        (cluster.shared / "chats.jsonl").write_text("".join(json.dumps(c) + "\n" for c in chats))
        self.settings = [*SETTINGS, f"data.train={cluster.shared}/chats.jsonl"]
        self.faults_by_disk: dict[str, Faults] = {}
        shutil.copytree(cluster.shared, self.disk("laptop") / "shared")

    def disk(self, name: str) -> Path:
        """What a machine has in place of the cluster's folder, which is all that it uses."""
        disk = self.cluster.folder / "disks" / name
        if not disk.exists():
            shutil.copytree(self.cluster.folder / "keys", disk / "keys")
            self.faults_by_disk[name] = Faults(disk / "faults", BINARIES)
        return disk

    def on(self, disk: str) -> list[str]:
        return seeing(self.disk(disk), self.cluster.folder)

    def start_apart(self, storage: object, disks: dict[str, str]) -> None:
        cluster = self.cluster
        flags = ["--state-dir", cluster.folder / "state", "--listen", cluster.address]
        flags += ["--credentials", cluster.folder / "keys", "--storage", storage]
        cluster.spawn("coordinator", "coordinator", *flags, prefix=self.on("head"))
        eventually(lambda: "Listening on" in cluster.log("coordinator"))
        for name, disk in disks.items():
            cluster.start_agent(name, prefix=self.on(disk))

    def type(self, user: str, *arguments: object) -> subprocess.CompletedProcess[str]:
        cluster = self.cluster
        token = cluster.folder / f"keys/users/{user}.token"
        command = [*cluster.hosts["laptop"].prefix, *self.on("laptop"), LOCKSTEP, *arguments]
        return subprocess.run(
            [*map(str, command), f"--token-file={token}"],
            capture_output=True,
            text=True,
            env={k: v for k, v in cluster.environment.items() if not k.startswith("AWS_")},
            timeout=200,
        )

    def assert_round_trip(self, disk_of_rank_1: str) -> str:
        cluster = self.cluster
        arguments = cluster.job_arguments(*self.settings)
        self.assert_exits(self.type("ann", "submit", *arguments), 1, "with --upload")
        self.faults_by_disk[disk_of_rank_1].arm("rank=1", "totals", "", "kill", skip=7)
        self.assert_exits(submitted := self.type("ann", "submit", *arguments, "--upload"), 0)
        job = submitted.stdout.strip()
        self.assert_exits(self.type("ann", "watch", job), 0, f"lockstep download {job}")
        ended = cluster.ask("status", job)
        self.assertEqual([worker["node"] for worker in ended["workers"]], ["a", "b"])
        self.assertEqual(ended["restarts"], 1)

        self.assert_exits(cluster.run("run", *arguments), 0)
        for to, *flags in [["last"], ["kept", "--step=12"]]:
            download = ["download", job, "--to", cluster.folder / to, *flags]
            self.assert_exits(self.type("bob", *download), 1, "belongs to ann")
            self.assert_exits(self.type("ann", *download), 0)
            fetched = self.disk("laptop") / to / "model.safetensors"
            self.assertTrue(fetched.read_bytes() == cluster.weights())
        for theft in [
            f"model.path={ended['model_dir']}",
            f"model.path={ended['spec']['model']['path']}",
            f"data.train={ended['spec']['data']['train'][0]['path']}",
        ]:
            result = self.type("bob", "submit", *arguments, f"--set={theft}", "--upload")
            self.assert_exits(result, 1, "leads outside")
        return job

    def test_a_user_who_shares_no_folder_trains_through_a_killed_worker(self) -> None:
        self.start_apart(self.cluster.folder / "storage", {"a": "head", "b": "head"})
        self.assert_round_trip("head")

    def test_through_a_bucket_the_nodes_share_no_folder_either(self) -> None:
        if not ObjectStore.available():
            self.skipTest("SeaweedFS is not on the PATH.")
        store = ObjectStore(self.cluster.folder / "store", HEAD_ADDRESS)
        self.addCleanup(store.close)
        self.cluster.environment |= store.environment
        self.start_apart("s3://runs/storage", {"a": "a", "b": "b"})
        self.cluster.ask("delete", self.assert_round_trip("b"))
        eventually(lambda: store.keys("storage/lockstep-user-storage/ann/") == ["area.json"])

    def test_a_node_that_cannot_see_the_storage_says_so(self) -> None:
        self.start_apart(self.cluster.folder / "storage", {"a": "head", "b": "b"})
        arguments = self.cluster.job_arguments(*self.settings)
        job = self.type("ann", "submit", *arguments, "--upload").stdout.strip()
        result = self.type("ann", "watch", job)
        self.assert_exits(result, 1, "cannot see the coordinator's storage", "--storage")
        self.assertEqual(self.cluster.ask("status", job)["failures"][0]["node"], "b")


if __name__ == "__main__":
    if not enter_namespaces():
        print("Skipped: this system allows no user namespaces, or lacks iproute2.")
        sys.exit(SKIPPED)
    main()

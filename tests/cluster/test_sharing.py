"""Named tokens, owners, the policy file, and the record of who did what."""

import json
import re
import shutil
import subprocess

from cluster import eventually
from cluster_case import ClusterCase, main


class Sharing(ClusterCase):
    def setUp(self) -> None:
        super().setUp()
        self.cluster.secure("127.0.0.1")
        self.keys = self.cluster.folder / "keys"
        self.tokens = {name: str(self.keys / f"{name}.token") for name in ["reader", "submitter"]}

    def add_user(self, name: str, *flags: str) -> None:
        result = self.cluster.run("credentials", self.keys, "--add-user", name, *flags)
        self.assert_exits(result, 0)
        self.tokens[name] = result.stdout.rstrip("\n")

    def run_as(self, name: str, *arguments: object) -> subprocess.CompletedProcess[str]:
        return self.cluster.run(*arguments, "--token-file", self.tokens[name])

    def submit_as(self, name: str, *settings: str, output: str = "out") -> str:
        result = self.run_as(name, "submit", *self.cluster.job_arguments(*settings, output=output))
        self.assert_exits(result, 0)
        return result.stdout.strip()

    def test_owners_accounts_and_changes_outlast_jobs_and_restarts(self) -> None:
        cluster = self.cluster
        self.start("ab", "--device-hour-price=3600")
        self.add_user("owner")
        self.add_user("other")
        job = self.submit_as("owner")
        self.assert_exits(cluster.run("wait", job), 0)
        ended = cluster.ask("status", job)
        self.assertEqual(ended["owner"], "owner")
        self.assertRegex(cluster.run("jobs").stdout, rf"{job} .* owner ")
        self.assert_exits(self.run_as("other", "delete", job), 1, "belongs to owner")
        self.assert_exits(self.run_as("owner", "delete", job), 0)
        self.assert_exits(cluster.run("drain", "a"), 0)
        cluster.kill_coordinator()
        cluster.start_coordinator()

        (cluster.shared / "alias").symlink_to(cluster.shared / "out")
        for output in ["out", "alias", "alias/checkpoints/attempt-0009", "out/model/inner"]:
            result = self.run_as("other", "submit", *cluster.job_arguments(output=output))
            self.assert_exits(result, 1, "belongs to owner")
        beside = cluster.job_arguments(output="out/theirs")
        self.assert_exits(self.run_as("other", "submit", *beside, "--validate-only"), 0)
        (account,) = cluster.ask("usage")["users"]
        self.assertEqual(account["user"], "owner")
        for key in ["device_seconds", "cost", "tokens"]:
            self.assertAlmostEqual(account["usage"][key], ended["usage"][key])
        changes = map(json.loads, cluster.run("changes", "--json").stdout.splitlines())
        self.assertEqual(
            [(one["user"], one["action"], one["subject"]) for one in changes],
            [("owner", "submit", job), ("owner", "delete", job), ("submitter", "drain", "a")],
        )

    def test_tokens_come_and_go_with_no_restart(self) -> None:
        cluster = self.cluster
        self.start("")
        self.add_user("guest", "--reader")
        self.assert_exits(self.run_as("guest", "jobs"), 0)
        self.assert_exits(self.run_as("guest", "submit", cluster.job_file), 1, "reader role")
        self.assert_exits(cluster.run("credentials", self.keys, "--add-user=guest"), 1, "already")
        self.assert_exits(cluster.run("credentials", self.keys, "--add-user=../x"), 2, "letters")
        self.tokens["guest"] = shutil.copy(self.tokens["guest"], str(cluster.folder))
        self.assert_exits(cluster.run("credentials", self.keys, "--remove-user=guest"), 0)
        self.assert_exits(self.run_as("guest", "jobs"), 1, "does not know this token")
        (self.keys / "readers/broken.token").write_text("short")
        self.assert_exits(cluster.run("jobs"), 0)
        self.assertIn("broken.token", cluster.log("coordinator"))

    def test_a_revoked_tokens_open_stream_ends_and_others_go_on(self) -> None:
        cluster = self.cluster
        self.start("a")
        self.add_user("guest", "--reader")
        job = cluster.submit("resources.workers=1", "training.steps=1000000")
        watchers = {
            name: cluster.spawn(name, "watch", job, "--token-file", self.tokens[name])
            for name in ["guest", "reader"]
        }
        eventually(lambda: all("step " in cluster.log(name) for name in watchers))
        self.assert_exits(cluster.run("credentials", self.keys, "--remove-user=guest"), 0)
        self.assertEqual(watchers["guest"].wait(timeout=60), 1)
        self.assertIn("has been revoked", cluster.log("guest"))
        cluster.ask("cancel", job)
        eventually(lambda: "Only its owner" in cluster.log("reader"))

    def test_a_policy_limits_priority_and_folders_and_workers_hold_to_it(self) -> None:
        cluster, shared = self.cluster, self.cluster.shared
        policy = cluster.folder / "policy.yaml"
        folders = [f"{shared}/$USER", f"{shared}/model"]
        users = {"submitter": {"gpus": 2}, "misspelt": {"gpus": 2}}
        limits = {"max_priority": 1, "folders": folders}
        policy.write_text(json.dumps({"default": limits, "users": users}))
        self.start("", "--policy", str(policy))
        self.assertEqual(re.findall(r"entry for (\w+)", cluster.log("coordinator")), ["misspelt"])
        self.add_user("owner")
        (shared / "owner").mkdir()
        own = f"data.train={shutil.copy(shared / 'tokens.bin', shared / 'owner')}"
        for settings, output, reason in [
            ([], "owner/out", "data.train"),
            ([own], "other/out", "output_dir"),
            ([own, "resources.priority=2000000000"], "owner/out", "at most 1"),
        ]:
            result = self.run_as(
                "owner", "submit", *cluster.job_arguments(*settings, output=output)
            )
            self.assert_exits(result, 1, reason, "policy")
        free = self.submit_as("submitter", "resources.priority=9")
        job = self.submit_as("owner", own, output="owner/out")
        (shared / "owner/tokens.bin").unlink()
        (shared / "owner/tokens.bin").symlink_to(shared / "tokens.bin")
        cluster.start_agent("a", 2)
        self.assert_exits(cluster.run("wait", job), 1, "leads outside")
        self.assert_exits(cluster.run("wait", free), 0)


if __name__ == "__main__":
    main()

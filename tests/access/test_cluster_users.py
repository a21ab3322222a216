"""Other users of the cluster, and edits to its tokens and policy while it runs."""

import json
import secrets
import shutil

from access_case import ANY_PORT, AccessCase
from cluster import eventually
from cluster_case import main


class PrivacyTest(AccessCase):
    def test_text_that_quotes_a_record_is_for_the_owner_and_admins(self) -> None:
        cluster = self.cluster
        self.secure()
        self.start("", ANY_PORT)
        good = json.dumps({"text": "An ordinary record, long enough to train on."}) + "\n"
        data = cluster.shared / "data.jsonl"
        data.write_text(good * 50)
        settings = [f"data.train={data}", "data.tokenizer=bytes", "resources.workers=1"]
        failing = self.submit_with("owner", *settings, output="failing")
        skipping = self.submit_with("owner", *settings, "data.bad_records=skip", "training.steps=1")
        data.write_text(good * 50 + json.dumps({"messages": [{"role": "hunter2"}]}) + "\n")
        cluster.start_agent("a", 2)
        self.assert_exits(self.run_with("owner", "wait", failing), 1, "hunter2")
        self.assert_exits(self.run_with("owner", "wait", skipping), 0)

        address = self.http_address()
        for name in ["owner", "admin", "other", "reader"]:
            shown = {"jobs": self.run_with(name, "jobs", "--json").stdout}
            shown["page"] = self.get(address, "/api/jobs", self.token(name))[1]
            for job in [failing, skipping]:
                for command in ["status", "watch", "logs"]:
                    result = self.run_with(name, command, job, "--json")
                    shown[f"{command} {job}"] = result.stdout + result.stderr
                for path in [f"/api/jobs/{job}", f"/api/jobs/{job}/logs"]:
                    shown[path] = self.get(address, path, self.token(name))[1]
            quoting = {place for place, text in shown.items() if "hunter2" in text}
            with self.subTest(name):
                if name in {"owner", "admin"}:
                    self.assertLessEqual({k for k in shown if "logs" not in k}, quoting)
                else:
                    self.assertEqual(quoting, set())
                self.assertIn(
                    '"state": "FAILED"', shown[f"status {failing}"].replace('":"', '": "')
                )
                self.assertIn('"loss"', shown[f"watch {skipping}"])

    def test_no_job_reads_the_coordinators_secrets_from_an_allowed_folder(self) -> None:
        cluster = self.cluster
        self.secure()
        self.start("", "--allow-path", str(cluster.folder))
        for secret in ["keys/submitter.token", "keys/server.key", "state/lockstep.db-wal"]:
            link = cluster.shared / "notes.txt"
            link.unlink(missing_ok=True)
            link.symlink_to(cluster.folder / secret)
            arguments = cluster.job_arguments(f"data.train={link}", "data.tokenizer=bytes")
            self.assert_exits(self.run_with("other", "submit", *arguments), 1, "no job may use")


class EditsTest(AccessCase):
    def test_an_agent_whose_token_is_replaced_saves_and_is_put_out(self) -> None:
        cluster = self.cluster
        self.secure()
        self.start("")
        accepted = self.tokens["agent"]
        held = cluster.folder / "held.token"
        shutil.copy(accepted, held)
        cluster.spawn("agent", "agent", "--name=a", "--cpu-slots=2", "--token-file", held)
        job = self.submit_held("resources.workers=1")["id"]

        # Any change to a job has the coordinator look at the file first.
        for unusable in ["short", "", None]:
            accepted.unlink() if unusable is None else accepted.write_text(unusable)
            self.assert_exits(cluster.run("resume", job), 0)
            self.assertEqual(cluster.node("a")["state"], "READY")
        self.assertEqual(cluster.ask("status", job)["state"], "RUNNING")

        accepted.write_text(secrets.token_hex(32))
        later = cluster.submit("resources.workers=1", "training.steps=1", output="later")
        self.assertEqual(cluster.node("a")["state"], "LEAVING")
        self.release_to_stop()
        eventually(lambda: "does not know this token" in cluster.log("agent"))
        self.assertEqual(cluster.node("a")["state"], "ABSENT")
        saved = cluster.ask("status", job)
        self.assertEqual((saved["state"], saved["checkpoint_step"]), ("QUEUED", saved["step"]))
        self.assertEqual(cluster.ask("status", later)["attempt"], 0)

        self.faults.disarm()
        shutil.copy(accepted, held)
        self.assert_exits(cluster.run("wait", later), 0)
        self.assert_recovers(job, "resources.workers=1", restarts=0)

    def test_the_policy_follows_its_file_and_outlasts_a_bad_edit(self) -> None:
        cluster = self.cluster
        self.secure()
        policy = cluster.folder / "policy.yaml"
        policy.write_text("default: {max_priority: 1}")
        self.start("a", "--policy", str(policy))

        def allows_priority(priority: int) -> bool:
            arguments = cluster.job_arguments(f"resources.priority={priority}")
            return self.run_with("owner", "submit", *arguments, "--validate-only").returncode == 0

        self.assertFalse(allows_priority(5))
        policy.write_text("default: {max_priority: 5}\n")
        self.assertTrue(allows_priority(5))
        policy.write_text("default:\n  max_priorty: 9\n")
        self.assertEqual((allows_priority(5), allows_priority(6)), (True, False))
        self.assertRegex(cluster.log("coordinator"), r"policy.yaml:2: .* stays in force")
        self.assertEqual(cluster.log("coordinator").count("stays in force"), 1)

        # The scheduler and running jobs see it too, with no call to prompt them.
        job = self.submit_with("owner", "resources.workers=1", "training.steps=1000000")
        cluster.await_job(job, lambda now: now["step"] > 0)
        policy.write_text("default: {max_hours: 0.00001}")
        self.assert_exits(cluster.run("wait", job), 1, "the cluster's policy")


if __name__ == "__main__":
    main()

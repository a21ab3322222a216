"""Other users of the machine, as real accounts."""

import re
import shutil
import subprocess
from pathlib import Path

from access_case import ANY_PORT, MEMBER, OUTSIDER, OWNER, AccessCase, acting_as
from cluster import BINARIES, ROOT, eventually
from cluster_case import main


def as_user(user: str) -> list[str]:
    return ["setpriv", "--reuid", user, "--regid", user, "--clear-groups"]


class LocalUsersTest(AccessCase):
    def setUp(self) -> None:
        super().setUp()
        self.need_other_users()
        cluster = self.cluster
        cluster.folder.chmod(0o777)
        cluster.shared.chmod(0o777)
        # The build's folder may be closed to them.
        for name in ["lockstep", "lockstep-worker"]:
            shutil.copy(BINARIES / name, cluster.folder)
        self.program = str(cluster.folder / "lockstep")

    def spawn_as(self, user: str, log: str, *arguments: object) -> subprocess.Popen[bytes]:
        return self.cluster.spawn(
            log,
            *arguments,
            prefix=as_user(user),
            environment={"LD_PRELOAD": ""},
            program=self.program,
        )

    def run_as(self, user: str, *arguments: object) -> subprocess.CompletedProcess[str]:
        command = [*as_user(user), self.program, *map(str, arguments)]
        return subprocess.run(
            command, capture_output=True, text=True, env=self.cluster.environment, timeout=60
        )

    def start_coordinator_as(self, user: str, *flags: str) -> subprocess.Popen[bytes]:
        cluster = self.cluster
        state = ["--state-dir", cluster.folder / user, "--listen", cluster.address]
        process = self.spawn_as(user, user, "coordinator", *state, *flags)
        eventually(lambda: "Listening on" in cluster.log(user))
        return process

    def test_a_coordinator_serves_only_its_own_user_and_root(self) -> None:
        cluster = self.cluster
        self.start_coordinator_as(OWNER, ANY_PORT)
        submitted = self.run_as(OWNER, "submit", *cluster.job_arguments())
        self.assert_exits(submitted, 0)
        job = submitted.stdout.strip()
        for command in [["submit", *cluster.job_arguments(output="theirs")], ["cancel", job]]:
            self.assert_exits(self.run_as(OUTSIDER, *command), 1, f"serves only {OWNER}")
        self.assertIn(f"serves only {OWNER}", self.run_as(OUTSIDER, "doctor").stdout)
        address = self.http_address(OWNER)
        for user, status in [("root", 200), (OWNER, 200), (OUTSIDER, 403)]:
            with acting_as(user):
                self.assertEqual(self.get(address, f"/api/jobs/{job}")[0], status, user)
        self.assertEqual([one["state"] for one in cluster.ask("jobs")["jobs"]], ["QUEUED"])

    def test_so_does_the_port_of_run(self) -> None:
        cluster = self.cluster
        arguments = cluster.job_arguments("training.steps=1000000", "resources.workers=1")
        run = self.spawn_as(OWNER, "run", "run", *arguments, ANY_PORT)
        page = self.http_address("run")
        listening = subprocess.check_output(["ss", "-Hltnp"], text=True)
        (api,) = set(re.findall(rf"(127\.0\.0\.1)]?(:\d+) .*pid={run.pid},", listening)) - {
            ("127.0.0.1", page.removeprefix("127.0.0.1"))
        }
        cluster.environment["LOCKSTEP_COORDINATOR"] = "".join(api)
        (job,) = eventually(lambda: cluster.ask("jobs")["jobs"])
        self.assert_exits(self.run_as(OUTSIDER, "cancel", job["id"]), 1, f"serves only {OWNER}")
        with acting_as(OUTSIDER):
            self.assertEqual(self.get(page, "/api/jobs")[0], 403)
        self.assert_exits(self.run_as(OWNER, "cancel", job["id"]), 0)
        run.wait(60)

    def test_an_agent_takes_no_jobs_from_another_user_who_takes_the_port(self) -> None:
        cluster = self.cluster
        own = self.start_coordinator_as(OWNER)
        self.spawn_as(OWNER, "agent", "agent", "--name=a")
        eventually(lambda: "Joined" in cluster.log("agent"))
        own.kill()
        own.wait()
        self.start_coordinator_as(MEMBER, "--allow-group", OWNER)
        eventually(lambda: f"belongs to {MEMBER}" in cluster.log("agent"), seconds=30)
        self.assert_exits(self.run_as(OWNER, "agent", "--name=b"), 1, "--allow-group")
        self.spawn_as(OWNER, "willing", "agent", "--name=c", "--allow-group", MEMBER)
        eventually(lambda: "Joined" in cluster.log("willing"))
        self.assertEqual([node["name"] for node in cluster.ask("nodes")["nodes"]], ["c"])

    def assert_private(self, *paths: Path) -> None:
        for path in paths:
            for user, code in [(OWNER, 0), (OUTSIDER, 1)]:
                reading = subprocess.run([*as_user(user), "test", "-r", path])
                self.assertEqual(reading.returncode, code, f"{user} and {path}")

    def test_the_state_is_private_even_if_an_older_release_left_it_open(self) -> None:
        state = self.cluster.folder / OWNER
        first = self.start_coordinator_as(OWNER)
        self.assert_private(state, *state.iterdir())
        first.kill()
        first.wait()
        state.chmod(0o755)
        for path in state.iterdir():
            path.chmod(0o644)
        (self.cluster.folder / f"{OWNER}.log").unlink()
        self.start_coordinator_as(OWNER)
        self.assertIn(state / "lockstep.db-wal", list(state.iterdir()))
        self.assert_private(*state.iterdir())

    def test_a_shard_is_as_private_as_its_text(self) -> None:
        text = Path(shutil.copy(ROOT / "LICENSE", self.cluster.shared / "notes.txt"))
        shutil.chown(text, OWNER)
        text.chmod(0o600)
        shard = text.with_suffix(".bin")
        made = self.run_as(OWNER, "tokenize", text, "--tokenizer=bytes", "--output", shard)
        self.assert_exits(made, 0)
        self.assert_private(shard)


if __name__ == "__main__":
    main()

"""Completion, by pressing Tab in real shells."""

import os
import pty
import re
import select
import shutil
import subprocess
import termios

from cluster import BINARIES
from cluster_case import ClusterCase, main

# What is typed before Tab, and the arguments that the command then gets.
CASES = {
    "coord": ["coordinator"],
    "logs x --fol": ["logs", "x", "--follow"],
    "eval m --precision b": ["eval", "m", "--precision", "bf16"],
    "eval m --precision=b": ["eval", "m", "--precision=bf16"],
    "jobs --state queued,ru": ["jobs", "--state", "queued,running"],
    "run my": ["run", "my job.yaml"],
    "run j --set tun\tshardi\tg": ["run", "j", "--set", "tuning.sharding=gradients"],
    "coordinator --state-dir m": ["coordinator", "--state-dir", "model"],
}


class Shells(ClusterCase):
    def assert_completes(self, shell: list[str], set_up: str) -> None:
        if not shutil.which(shell[0]):
            self.skipTest(f"{shell[0]} is not on the PATH")
        cluster = self.cluster
        cluster.start_coordinator()
        job = cluster.submit("name=$(touch made): `touch made`")
        cluster.start_agent("node $(touch made)")
        del cluster.environment["LOCKSTEP_COORDINATOR"]
        named = ["--coordinator", cluster.address]
        cases = CASES | {
            f"status {' '.join(named)} j": ["status", *named, job],
            f"drain {' '.join(named)} n": ["drain", *named, "node $(touch made)"],
        }
        (cluster.shared / "my job.yaml").touch()
        # It stands in for the program, except to answer the shell.
        spy = cluster.folder / "lockstep"
        spy.write_text(
            f'#!/bin/sh\ncase $1 in __complete|completion) exec "{BINARIES}/lockstep" "$@";; esac\n'
            "printf '<<%s>>' \"$@\"; echo '<<END>>'\n"
        )
        spy.chmod(0o755)
        ours, theirs = pty.openpty()
        termios.tcsetwinsize(theirs, (50, 250))
        environment = {"PATH": f"{cluster.folder}:/usr/bin:/bin", "HOME": str(cluster.folder)}
        process = subprocess.Popen(
            ["setsid", "--ctty", *shell],
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            cwd=cluster.shared,
            env=environment | {"TERM": "xterm", "LANG": "C.UTF-8"},
        )
        for cleanup in (lambda: os.close(ours), process.wait, process.kill):
            self.addCleanup(cleanup)
        os.close(theirs)

        def enter(keys: str) -> list[str]:
            os.write(ours, f"{keys}\r".encode())
            screen = b""
            while b"<<END>>" not in screen:
                self.assertTrue(select.select([ours], [], [], 60)[0], screen)
                screen += os.read(ours, 4096)
            return [word.rstrip("/") for word in re.findall("<<(.*?)>>", screen.decode())[:-1]]

        enter(f"{set_up}; lockstep ready")
        for typed, arguments in cases.items():
            self.assertEqual(enter(f"lockstep {typed}\t"), arguments)
        self.assertFalse((cluster.shared / "made").exists())


class BashTest(Shells):
    def test_it_completes(self) -> None:
        self.assert_completes(["bash", "--norc"], "source <(lockstep completion bash)")

    def test_every_command_and_flag_in_the_help_is_offered(self) -> None:
        def offered(*words: str) -> set[str]:
            lines = self.cluster.run("__complete", *words).stdout.splitlines()[1:]
            return {line.split("\t")[0] for line in lines}

        commands = set(re.findall(r"(?m)^  ([a-z]+)  ", self.cluster.run("--help").stdout))
        self.assertEqual(offered(""), commands)
        self.assertIn("doctor", commands)
        for command in commands:
            usage = self.cluster.run(command, "--help").stdout
            flags = set(re.findall(r"(?m)^  (?:-\w,)?(--[a-z-]+)", usage))
            self.assertEqual(offered(command, "--"), flags)


class ZshTest(Shells):
    def test_it_completes(self) -> None:
        set_up = "autoload compinit; compinit -u -D; source <(lockstep completion zsh)"
        self.assert_completes(["zsh", "--no-rcs"], set_up)


class FishTest(Shells):
    def test_it_completes(self) -> None:
        self.assert_completes(["fish", "--no-config"], "lockstep completion fish | source")


if __name__ == "__main__":
    main()

"""A model's or a dataset's text cannot drive a terminal, and reaches a pipe as it is."""

import contextlib
import os
import pty
import re
import subprocess
import tty
from pathlib import Path

from cluster import LOCKSTEP
from cluster_case import main
from dataset_case import DatasetCase

CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class TerminalTest(DatasetCase):
    def on_terminal(self, *arguments: str | Path) -> str:
        ours, theirs = pty.openpty()
        self.addCleanup(os.close, ours)
        tty.setraw(theirs)
        shown = b""
        with subprocess.Popen([LOCKSTEP, *arguments], stdout=theirs, env=self.environment) as child:
            os.close(theirs)
            with contextlib.suppress(OSError):  # How a terminal ends.
                while more := os.read(ours, 4096):
                    shown += more
        self.assertEqual(child.returncode, 0)
        return shown.decode()

    def test_control_characters_are_shown_as_escapes(self) -> None:
        self.training = {"steps": 1, "global_batch_size": 1}
        self.weights(self.write_records([{"text": "\x1b]0;title\x07\x9b2J" * 20}]))
        preview = self.on_terminal("preview", self.folder / "job.yaml")
        self.assertIn(r"\x1b]0;title\x07\x9b2J", preview)
        # A model that has hardly trained writes any byte.
        sample = ["sample", f"{self.folder}/out1/model", "--prompt", "a\tb", "--max-tokens", "60"]
        sample += ["--temperature", "5", "--top-k", "0", "--seed", "1"]
        piped = subprocess.check_output([LOCKSTEP, *sample], env=self.environment).decode()
        self.assertRegex(piped, CONTROL)
        want = CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", piped)
        self.assertEqual(self.on_terminal(*sample), want)


if __name__ == "__main__":
    main()

"""The commands of the README and of Getting started, as they are printed, in a copy of the tree.

Three things differ. Jobs are cut to a few steps, the Hub's model is a tiny one in its cache, and
the scripts that build and test do nothing, since they are what runs this.
"""

import os
import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

from cluster import BINARIES, ROOT
from cluster_case import main
from manual import code_blocks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PRIVATE = ["unshare", "--user", "--map-root-user", "--net", "--pid", "--fork", "--kill-child"]
PRIVATE += ["--mount-proc"]


def shortened(text: str) -> str:
    return re.sub(r"\b(steps|epochs): \d+", "steps: 8", text)


# A preset of the same shape, or a larger one, in place of a model on the Hub.
STAND_IN = "--set model.hub= --set model.preset="
STAND_IN_TEACHER = """{"model_type": "qwen2", "vocab_size": 151936, "hidden_size": 1536,
"intermediate_size": 8960, "num_hidden_layers": 28, "num_attention_heads": 12,
"num_key_value_heads": 2}"""


class CommandsTest(unittest.TestCase):
    def setUp(self) -> None:
        self.tree = Path(self.enterContext(tempfile.TemporaryDirectory(prefix="lockstep manual ")))
        for folder in ("config/examples", "docs", "scripts"):
            shutil.copytree(ROOT / folder, self.tree / folder)
        shutil.copy(ROOT / "README.md", self.tree)
        (self.tree / "build").symlink_to(BINARIES.parent)
        for script in ("build.sh", "test.sh"):
            (self.tree / "scripts" / script).write_text("#!/bin/sh\n")
        for example in self.tree.glob("config/examples/*.yaml"):
            example.write_text(shortened(example.read_text()))

    def run_shell(self, commands: str, *prefix: str) -> str:
        environment = {
            "PATH": f"{self.tree}/installed/usr/local/bin:{os.environ['PATH']}:/usr/sbin",
            "DESTDIR": str(self.tree / "installed"),
            "HOME": str(self.tree),
            "HF_HUB_OFFLINE": "1",
        }
        script = 'sudo() { "$@"; }\n' + shortened(commands)
        return subprocess.check_output(
            [*prefix, "bash", "-euxc", script], cwd=self.tree, env=environment, text=True
        )

    def assert_trained(self, name: str) -> None:
        output = self.tree / "runs" / name
        self.assertEqual(len((output / "metrics.jsonl").read_text().splitlines()), 8)
        self.assertTrue((output / "model/model.safetensors").exists())

    def test_the_readme(self) -> None:
        demo, lora = code_blocks("README.md", "sh")
        self.run_shell(re.sub(r" \[\w+\]", "", demo))
        (trained,) = self.tree.glob("runs/demo-*")
        self.assert_trained(trained.name)

        (name,) = re.findall(r"hub: (\S+)", (self.tree / "config/examples/lora.yaml").read_text())
        cached = self.tree / f".cache/huggingface/hub/models--{name.replace('/', '--')}"
        shutil.copytree(trained / "model", cached / "snapshots" / ("0" * 40))
        (cached / "refs").mkdir()
        (cached / "refs/main").write_text("0" * 40)
        (self.tree / "chats.jsonl").write_text((ROOT / "tests/golden/chats.jsonl").read_text() * 40)
        self.run_shell(lora)
        self.assert_trained("lora")
        self.assertTrue((self.tree / "runs/lora/adapter/adapter_config.json").exists())
        self.run_shell(lora.replace("lora", "chat"))
        self.assert_trained("chat")

    def test_getting_started(self) -> None:
        if subprocess.run([*PRIVATE, "true"]).returncode != 0:
            self.skipTest("this system allows no user namespaces with their own /proc")
        *before, last = code_blocks("docs/getting-started.md", "sh")
        joined = "until lockstep nodes | grep ready; do ((SECONDS < 200)); sleep 0.1; done\n"
        page = "curl --fail --silent http://localhost:7421\n"
        commands = "".join(["ip link set lo up\n", *before, joined, page, last])
        printed = self.run_shell(commands, *PRIVATE)
        for name in ("first", "second", "third"):
            self.assert_trained(name)
        for text in ("<title>Lockstep", "The last 7 steps of attempt 1"):
            self.assertIn(text, printed)

    def test_the_examples_for_hub_models_and_other_trainers_recipes_fit_their_gpus(self) -> None:
        page = (self.tree / "docs/other-trainers.md").read_text()
        recipes = re.findall(r"(?s)```yaml\n(.*?)```", page)
        jobs = zip(recipes, ["llama3-8b"] * 4 + ["qwen3-4b"] * 2 + ["qwen3-0.6b"], strict=True)
        (self.tree / "teacher").mkdir()
        (self.tree / "teacher/config.json").write_text(STAND_IN_TEACHER)
        for recipe, preset in jobs:
            local = re.sub(r"teacher: \{.*?\}", "teacher: {path: teacher}", recipe)
            (self.tree / "job.yaml").write_text(local)
            self.run_shell(f"build/bin/lockstep plan job.yaml --gpu h100 {STAND_IN}{preset}")
        for name, gpu, preset in [
            ("qlora", "rtx4090", "llama3-8b"),
            ("experts", "rtx4090", "gpt-oss-20b"),
            ("dpo", "h100", "qwen3-4b"),
            ("continued-pretraining", "h100", "qwen3-4b"),
        ]:
            job = f"config/examples/{name}.yaml"
            self.run_shell(f"build/bin/lockstep plan {job} --gpu {gpu} {STAND_IN}{preset}")

    def test_the_example_that_is_too_large_runs_when_it_is_shrunk(self) -> None:
        examples = sorted(path.name for path in self.tree.glob("config/examples/*"))
        names = "chat continued-pretraining dpo experts llama-13b lora qlora tiny"
        tried = [f"{name}.yaml" for name in names.split()]
        self.assertEqual(examples, tried, "Run the new one.")
        self.run_shell(
            "mkdir config/examples/shards\n"
            "build/bin/lockstep tokenize --tokenizer bytes docs"
            " --output config/examples/shards/0.bin\n"
            "build/bin/lockstep run config/examples/llama-13b.yaml --set model.preset=tiny"
            " --set data.sequence_length=2 --set resources.workers=2 --set resources.device=cpu"
        )
        self.assert_trained("llama-13b")


class PagesTest(unittest.TestCase):
    def test_every_link_leads_to_a_file_and_a_heading(self) -> None:
        broken = []
        for page in PAGES:
            for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
                name, _, anchor = link.partition("#")
                target = page.parent / name if name else page
                if not target.exists() or (anchor and anchor not in self.anchors_of(target)):
                    broken.append(f"{page.name}: {link}")
        self.assertEqual(broken, [])

    def anchors_of(self, page: Path) -> list[str]:
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]

    def test_the_messages_that_troubleshooting_quotes_are_the_programs_own(self) -> None:
        folders = ["base", "cli", "comm", "config", "data", "kernels", "model", "plan", "fit"]
        folders += ["server", "worker"]
        source = "".join(file.read_text() for f in folders for file in (ROOT / f).rglob("*.cc"))
        joined = re.sub(r'"\s+"', "", source)
        quoted = re.findall(r'(?m)^\| "(.*?)"', (ROOT / "docs/troubleshooting.md").read_text())
        self.assertTrue(quoted)
        self.assertEqual([text for text in quoted if text not in joined], [])


if __name__ == "__main__":
    main()

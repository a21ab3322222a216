"""What people do to a job's files while it runs."""

import random
import shutil
from collections.abc import Callable
from pathlib import Path

from cluster import ROOT


class JobFiles:
    """One job's own inputs and output. Each fault returns the path that an error must name."""

    def __init__(self, shared: Path, name: str) -> None:
        self.inputs = shared / f"{name}-inputs"
        self.output = shared / name
        self.model = self.inputs / "model"
        self.shard = self.inputs / "tokens.bin"
        self.validation = self.inputs / "held-out.txt"
        self.disturbed: list[Path] = []
        shutil.copytree(shared / "model", self.model)
        for file in (ROOT / "tests/stored/v1/start").glob("tokenizer*"):
            shutil.copy(file, self.model)
        shutil.copy(shared / "tokens.bin", self.shard)
        self.validation.write_text("Text that is held out of training. " * 100)

    def settings(self) -> list[str]:
        return [
            f"model.path={self.model}",
            f"data.train={self.shard}",
            f"data.validation={self.validation}",
            "evaluation.every_steps=10",
        ]

    def edit_input(self, rng: random.Random) -> Path:
        """Changes one token, letter or weight in place."""
        path = rng.choice([self.shard, self.validation, self.model / "model.safetensors"])
        with path.open("r+b") as file:
            file.seek(-2 * rng.randint(1, 100), 2)
            (byte,) = file.read(1)
            file.seek(-1, 1)
            file.write(bytes([byte ^ 2]))
        return self.model if path.parent == self.model else path

    def truncate_input(self, rng: random.Random) -> Path:
        path = self._any_input(rng)
        with path.open("r+b") as file:
            file.truncate(rng.randrange(path.stat().st_size))
        return path

    def remove_input(self, rng: random.Random) -> Path:
        path = self._any_input(rng)
        path.unlink()
        return self.model if path.parent == self.model else path

    def move_input(self, rng: random.Random) -> Path:
        path = rng.choice([self.model, self.shard, self.validation])
        path.rename(path.with_name(f"moved-{path.name}"))
        return path

    def remove_output(self, rng: random.Random) -> Path:
        path = rng.choice([self.output, self.output / "checkpoints"])
        shutil.rmtree(path, ignore_errors=True)
        return self.output

    def move_output(self, _: random.Random) -> Path:
        self.output.rename(self.output.with_name(f"moved-{self.output.name}"))
        return self.output

    def damage_checkpoints(self, rng: random.Random) -> Path:
        for path in self.output.glob("checkpoints/*/*/rank-00000.safetensors"):
            path.unlink() if rng.random() < 0.5 else path.write_bytes(b"")
        return self.output / "checkpoints"

    def damage_metrics(self, rng: random.Random) -> Path:
        path = self.output / "metrics.jsonl"
        path.unlink() if rng.random() < 0.5 else path.write_bytes(b"")
        return path

    def _any_input(self, rng: random.Random) -> Path:
        names = ["model.safetensors", "tokenizer.json"]
        return rng.choice([self.shard, self.validation, *(self.model / name for name in names)])


FILE_FAULTS: list[Callable[[JobFiles, random.Random], Path]] = [
    JobFiles.edit_input,
    JobFiles.truncate_input,
    JobFiles.remove_input,
    JobFiles.move_input,
    JobFiles.remove_output,
    JobFiles.move_output,
    JobFiles.damage_checkpoints,
    JobFiles.damage_metrics,
]

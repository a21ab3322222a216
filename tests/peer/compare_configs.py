"""Counts the language model's parameters in each config.json, as `plan` and transformers do."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from lockstep_cli import Verdicts, lockstep, write_job


def main() -> int:
    verdicts = Verdicts()
    for path in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as folder:
            shutil.copy(path, Path(folder) / "config.json")
            job = {
                "model": {"path": folder},
                "data": {"train": "unused.txt"},
                "training": {"steps": 1, "global_batch_size": 64},
                "resources": {"workers": 64},
            }
            plan = lockstep("plan", write_job(job, Path(folder) / "out"), "--gpu", "h100", "--json")
            config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
        with torch.device("meta"):
            theirs = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
        verdicts.check(f"{path}: {theirs}", abs(json.loads(plan)["parameters"] - theirs), 0)
    return int(verdicts.failed)


if __name__ == "__main__":
    sys.exit(main())

"""A model whose replies are several messages, as gpt-oss's are, from training to sampling."""

import json
import subprocess
import unittest
from pathlib import Path

from cluster import LOCKSTEP
from model_case import ModelCase, chat, write_tokenizer

TEMPLATE = Path(__file__).parents[1] / "chat/templates/with_channels.jinja"
TOKENS = ["<|return|>", "<|call|>", "<|end|>", "<|start|>", "<|channel|>"]
REPLY = "<|channel|>analysis<|message|>2k<|end|><|start|>assistant<|channel|>final<|message|>No.\n"


class ChannelsTest(ModelCase):
    def test_generation_stops_after_the_answer_and_not_the_reasoning(self) -> None:
        write_tokenizer(self.copy_model("llama"), TOKENS, TEMPLATE.read_text())
        self.write_records("chats.jsonl", [chat("4?", "<think>2k</think>No.")] * 2)
        self.train("training.steps=120", "data.sequence_length=128")
        config = json.loads((self.folder / "out/model/generation_config.json").read_text())
        stops = {TOKENS[i - 256] for i in config["eos_token_id"] if i >= 256}
        self.assertEqual(stops, {"<|return|>", "<|call|>"})
        # The template refuses a second turn if the first one's channels are in its history.
        replies = subprocess.run(
            [LOCKSTEP, "sample", "out/model", "--chat", "--temperature=0", "--max-tokens=60"],
            cwd=self.folder,
            input="4?\n4?\n",
            capture_output=True,
            text=True,
        )
        self.assertEqual(replies.returncode, 0, replies.stderr)
        self.assertEqual(replies.stdout[: len(REPLY)], REPLY)


if __name__ == "__main__":
    unittest.main()

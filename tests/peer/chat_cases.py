"""Seeded conversations, and what transformers makes of them."""

import random
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Any
from unittest import mock

from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from transformers.utils import chat_template_utils

Json = dict[str, Any]

BOS = "<s>"
EOS = "</s>"
PINNED_DATE = datetime(2024, 7, 26)

PHRASES = [
    "Hi",
    "Hi",
    "",
    " ",
    "\n",
    "What is 2 + 2?",
    "\u00a0padded\u2003\t",
    "naïve 日本語 😀",
    'a "quote", it\'s \\ \x01\x7f\r\n',
    "{{ braces }} {% too %}",
    "<think>\nhm\n</think>\n\nso",
    "<|im_end|>",
    "<|im_start|>assistant\n",
    "<|eot_id|>",
    "<|stop|><|over|>",
    EOS,
]

TOOL: Json = {
    "type": "function",
    "function": {
        "name": "tide",
        "description": "Höhe <m>",
        "parameters": {
            "type": "object",
            "properties": {"port": {"type": "string", "description": "Where"}},
            "required": [],
        },
    },
}


def make_case(rng: random.Random) -> Json:
    """One conversation, with its tools and whether it ends in a generation prompt."""

    def text() -> str:
        return "".join(rng.choices(PHRASES, k=rng.randint(1, 3)))

    def tool_call() -> Json:
        values = [text(), -3, 0.5, 1e-07, 2.0, True, None, [1, {"b": text()}], {}]
        arguments = {"port": text(), "at": rng.choice(values)}
        function = {"name": "tide", "arguments": arguments}
        return {"id": f"call{rng.randrange(10**5):05}", "type": "function", "function": function}

    has_tools = rng.random() < 0.35
    messages: list[Json] = []
    if rng.random() < 0.4:
        messages.append({"role": "system", "content": text()})
    for _ in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": text()})
        if has_tools and rng.random() < 0.6:
            calls = [tool_call() for _ in range(rng.choice([1, 1, 2]))]
            content = rng.choice([None, "", text()])
            messages.append({"role": "assistant", "content": content, "tool_calls": calls})
            for call in calls:
                result = rng.choice([text(), text(), {"height": 1.5, "note": text()}])
                messages.append({"role": "tool", "content": result, "tool_call_id": call["id"]})
        messages.append({"role": "assistant", "content": text()})
        if rng.random() < 0.25:
            messages[-1][rng.choice(["reasoning_content", "thinking"])] = text()
    prompt = rng.random() < 0.25
    return {
        "messages": messages[:-1] if prompt else messages,
        "tools": [TOOL] * rng.randint(1, 2) if has_tools else None,
        "add_generation_prompt": prompt,
    }


def make_cases(seed: int, count: int) -> list[Json]:
    rng = random.Random(seed)
    return [make_case(rng) for _ in range(count)]


def ending_in_a_call(case: Json) -> list[Json]:
    """The case up to its first call, if it has one. Some templates print reasoning only there."""
    for index, message in enumerate(case["messages"]):
        if "tool_calls" in message:
            reasoned = {**message, "content": "", "thinking": "Hm.", "reasoning_content": "Hm."}
            start = case["messages"][:index]
            return [
                {**case, "messages": [*start, last], "add_generation_prompt": False}
                for last in (message, reasoned)
            ]
    return []


@dataclass
class Rendered:
    text: str
    generated: list[list[int]]  # Byte spans of the {% generation %} blocks.


@cache
def blank_tokenizer() -> Any:
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE()), bos_token=BOS, eos_token=EOS
    )


def render(template: str, case: Json) -> Rendered:
    """Calls apply_chat_template on the pinned date. Raises whatever the template does."""
    options = {
        "chat_template": template,
        "tools": case["tools"],
        "add_generation_prompt": case["add_generation_prompt"],
    }
    spans: list[tuple[int, int]] = []
    with mock.patch.object(chat_template_utils, "datetime") as clock:
        clock.now.return_value = PINNED_DATE
        text = blank_tokenizer().apply_chat_template(case["messages"], tokenize=False, **options)
        if "endgeneration %}" in template or "endgeneration -%}" in template:
            # apply_chat_template reports the blocks only as tokens; this gives characters.
            messages = [{k: v for k, v in m.items() if v is not None} for m in case["messages"]]
            _, (spans,) = chat_template_utils.render_jinja_template(
                [messages],
                return_assistant_tokens_mask=True,
                bos_token=BOS,
                eos_token=EOS,
                **options,
            )
    return Rendered(text, [[len(text[:at].encode()) for at in s] for s in spans if s[0] < s[1]])

"""Compares Lockstep's chat templates with apply_chat_template on seeded conversations.

Each argument is a model folder, a template file, a hub name, chatml or plain.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from chat_cases import BOS, EOS, Json, Rendered, ending_in_a_call, make_cases, render
from transformers import AutoTokenizer


def locate(name: str, scratch: Path) -> tuple[str, str | None]:
    """What to give Lockstep, and the source as transformers finds it unless it is built in."""
    if name in ("chatml", "plain"):
        return name, None
    if Path(name).is_file():
        return name, Path(name).read_text(encoding="utf-8")
    tokenizer = AutoTokenizer.from_pretrained(name)
    if not Path(name).is_dir():
        tokenizer.save_pretrained(scratch / "model")
        name = str(scratch / "model")
    return name, tokenizer.get_chat_template()


def span_problem(
    source: str, case: Json, want: Rendered, got: Json, endings: list[str]
) -> str | None:
    if want.generated:
        return None if got["trained"] == want.generated else f"spans should be {want.generated}"
    # transformers has no spans for this template, so check what must hold of them.
    text = want.text.encode()
    turns = [i for i, message in enumerate(case["messages"]) if message["role"] == "assistant"]
    if len(turns) != len(got["trained"]):
        return "there is not one span for each assistant turn"
    for index, (begin, end) in zip(turns, got["trained"], strict=True):
        message, reply = case["messages"][index], text[begin:end].decode()
        words = (message["content"] or "").split("</think>")[-1].strip()
        if "tool_calls" in message:
            words = message["tool_calls"][0]["function"]["name"]
        if words not in reply or not reply.endswith(tuple(endings)):
            return f"the span {reply!r} lacks its content or terminator"
        before = {**case, "messages": case["messages"][:index], "add_generation_prompt": True}
        prompt = render(source, before).text.encode()
        if text.startswith(prompt) and begin != len(prompt):
            return f"the span {reply!r} does not start where the generation prompt ends"
    return None


def compare(
    name: str, renderer: Path, cases: list[Json], scratch: Path, marked: str | None
) -> bool:
    target, source = locate(name, scratch)
    path = scratch / "cases.jsonl"
    path.write_text("".join(json.dumps(case) + "\n" for case in cases))
    run = subprocess.run([renderer, target, BOS, EOS, path], capture_output=True, check=False)
    if run.returncode != 0:
        print(f"FAIL {name}: {run.stderr.decode().strip()}")
        return False
    head, *results = (json.loads(line) for line in run.stdout.splitlines())
    source = source or head["source"]
    same = both_refuse = with_spans = 0
    for case, got in zip(cases, results, strict=True):
        try:
            want = render(source, case)
        except Exception as error:  # A template can raise anything.
            both_refuse += 1
            problem = f"transformers refuses it: {error}" if "text" in got else None
        else:
            same += 1
            problem = None if got.get("text") == want.text else f"text should be {want.text!r}"
            if problem is None and "trained" in got and not case["add_generation_prompt"]:
                with_spans += 1
                if marked is not None:
                    want = render(marked, case)
                problem = span_problem(source, case, want, got, head["endings"])
            elif problem is None and "error" in got and "would drop" not in got["error"]:
                problem = "it cannot be trained on"
        if problem is not None:
            print(f"FAIL {name}: {problem}\n  case: {case}\n  got: {got}")
            return False
    print(
        f"{'ok  ' if with_spans else 'FAIL'} {name}: {same} equal ({with_spans} with spans), "
        f"{both_refuse} refused by both; turns end in {' or '.join(head['endings'])}"
    )
    return with_spans > 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", nargs="+")
    parser.add_argument("--renderer", type=Path, default=Path("build/bin/render_chat"))
    parser.add_argument("--cases", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--spans-from", type=Path, help="the same template with {%% generation %%} blocks"
    )
    args = parser.parse_args()
    marked = args.spans_from.read_text(encoding="utf-8") if args.spans_from else None
    cases = make_cases(args.seed, args.cases)
    cases += [cut for case in cases for cut in ending_in_a_call(case)]
    failures = 0
    for name in args.templates:
        with tempfile.TemporaryDirectory() as scratch:
            failures += not compare(name, args.renderer, cases, Path(scratch), marked)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())

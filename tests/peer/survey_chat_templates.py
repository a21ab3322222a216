"""Counts the template files that transformers renders and Lockstep refuses or prints otherwise.

Unlike compare_chat_templates.py it leaves the trained spans alone, so it suits any template.
"""

import argparse
import collections
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from chat_cases import BOS, EOS, Json, make_cases, render


def peer_text(source: str, case: Json) -> str | None:
    try:
        return render(source, case).text
    except Exception:  # A template can raise anything.
        return None


def judge(template: Path, renderer: Path, cases: list[Json], cases_file: Path) -> tuple[str, str]:
    """A verdict, and the reason for it."""
    source = template.read_text(encoding="utf-8")
    wanted = [peer_text(source, case) for case in cases]
    if not any(wanted):
        return "refused by transformers", ""
    run = subprocess.run([renderer, template, BOS, EOS, cases_file], capture_output=True)
    if run.returncode != 0:
        return "refused", run.stderr.decode().strip()
    results = [json.loads(line) for line in run.stdout.splitlines()[1:]]
    for want, got in zip(wanted, results, strict=True):
        if want is not None and got.get("text") != want:
            return "different", f"{want!r} became {got.get('text', got.get('error'))!r}"
    if not any("trained" in got for got in results):
        return "refused", results[0]["error"]
    return "equal", ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", nargs="+", type=Path)
    parser.add_argument("--renderer", type=Path, default=Path("build/bin/render_chat"))
    parser.add_argument("--cases", type=int, default=100)
    args = parser.parse_args()
    cases = make_cases(1, args.cases)
    verdicts: collections.Counter[str] = collections.Counter()
    with tempfile.NamedTemporaryFile("w") as file:
        file.write("".join(json.dumps(case) + "\n" for case in cases))
        file.flush()
        for template in args.templates:
            verdict, reason = judge(template, args.renderer, cases, Path(file.name))
            verdicts[verdict] += 1
            if verdict != "equal":
                print(f"{template.name}: {verdict}. {reason}")
    print(dict(verdicts))
    return 1 if verdicts["different"] else 0


if __name__ == "__main__":
    sys.exit(main())

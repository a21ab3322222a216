"""Writes tests/chat/golden/ and tests/jinja/golden/ with transformers' renderer.

Templates in tests/chat/templates/ mark their replies with comments. Turned into
{% generation %} tags, these give the spans that Lockstep must find without them.
"""

import json
import re
from pathlib import Path

from chat_cases import Json, ending_in_a_call, make_cases, render

FOLDER = Path(__file__).resolve().parents[1] / "chat"
CASES_PER_TEMPLATE = 14

SNIPPETS = {
    "trim_blocks": "a\n  {% if true %}\n  b\n  {% endif %}\n  {{ 'c' }}\nd\n\n",
    "whitespace_signs": "a \n{%- if true -%}\n b {%+ endif +%}\n  {%+ set x = 1 %} {{- x -}} \n!",
    "comments": "  {# a #}\nb {#- c\n -#} d {# {{ #} e{ {\n\t{# f #}",
    "line_ends": "a\r\n{% if true %}\r\nb\rc{% endif %}\r\n",
    "escapes": r"""{{ 'a\n\t\\\'\x41\u00e9\U0001F600\101\q' "\"}}" }}{{ {'a': {'b': 1}} }}""",
    "arithmetic": "{{ 1 + 2 * 3 - -4 }} {{ -7 // 2 }} {{ -7 % 3 }} {{ 7 % -3 }} {{ 7 / 2 }} "
    "{{ 1.5 * 2 }} {{ 1e16 }} {{ 1e15 }} {{ 0.00001 }} {{ true + 1 }} {{ '-' * 3 ~ 1 ~ none }}",
    "logic": "{{ 0 or '' or 'x' }} {{ 1 and [] }} {{ not 1 == 2 }} {{ 'a' < 'b' }} {{ 1 >= 1.0 }} "
    "{{ 'y' if 0 else 'n' if 1 else 'z' }} [{{ 'y' if 0 }}] {{ (1, 2) == [1, 2] }}",
    "membership": "{{ 'é' in 'café' }} {{ 2 not in [1, 2] }} {{ 'a' in {'a': none} }} "
    "{{ 1 in missing }} {{ {'a': 1, 'b': 2} == {'b': 2, 'a': 1} }}",
    "slices": "{% set s = 'aé日😀z' %}{{ s[1:-1] }} {{ s[::-1] }} {{ s[-1] }}{{ s[2] }}{{ s[9] }} "
    "{{ s[4:0:-2] }} {{ s[-9:9] }} {{ [1, 2, 3][1:] + [4] }} {{ [[1, 2]].0.1 }} {{ s | length }}",
    "undefined": "[{{ missing }}{{ messages[0].nothing }}{{ messages[5] }}{{ none.x }}] "
    "{{ missing | length }} {{ missing | default('d') }} {{ '' | default('e', true) }} "
    "{% for x in missing %}x{% else %}empty{% endfor %} {{ tools }} {{ documents }}",
    "scopes": "{% set x = 0 %}{% set ns = namespace(n=0) %}{% for i in [1, 2] %}{{ x }}"
    "{% set x = i %}{{ x }}{% set ns.n = ns.n + i %}{% endfor %} {{ x }} {{ ns.n }} [{{ i }}]"
    "{% if true %}{% set a, b = 1, 2 %}{% endif %}{{ a }}{{ b }}",
    "loop_fields": "{% for c in 'abcd' if c != 'b' %}{% for d in [0] %}{% endfor %}{{ loop.index }}"
    "{{ loop.revindex0 }}{{ loop.first }}{{ loop.last }}{{ loop.length }}{{ loop.previtem }}"
    "{{ loop.nextitem }};{% endfor %}",
    "loop_controls": "{% for i in range(9, 0, -1) %}{% if i is even %}{% continue %}"
    "{% elif i < 4 %}{% break %}{% endif %}{{ i }}{% endfor %}",
    "macros": "{% macro down(n, sep='-') %}{{ n }}{{ i }}{{ top }}{% if n %}{{ sep }}"
    "{{ down(n - 1, sep=sep) }}{% endif %}{% endmacro %}{% set top = '.' %}"
    "{% for i in [7] %}{{ down(2) }} {{ down(1, '+') | length }}{% endfor %}",
    "set_block": "{% set x %} a{{ 1 }} {% endset %}[{{ x | trim }}]",
    "tests": "{% for v in [missing, none, true, false, 1, 1.5, 's', [], {}] %}"
    "{% for t in [v is defined, v is none, v is true, v is false, v is boolean, v is integer, "
    "v is float, v is number, v is string, v is mapping, v is iterable, v is sequence, "
    "v is not equalto 1] %}{{ t + 0 }}{% endfor %} {% endfor %}{{ strftime_now is defined }}",
    "string_methods": r"{{ ' a  b\u2003c '.split() }} {{ 'a,b,,c'.split(',', 2) }} "
    r"{{ ' a b c '.split(none, 1) }} {{ 'éaéé'.strip('é') }} [{{ '\x1c\x85 a\u3000'.lstrip() }}] "
    "{{ 'ab'.startswith(('x', 'a')) }} {{ 'ab'.endswith('a') }} {{ 'aaa'.replace('a', 'bb', 2) }} "
    "{{ 'éA bC'.title() }} {{ 'éA b' | capitalize }} {{ 'é' | upper }} {{ '-'.join(['a', 'b']) }}",
    "dict_methods": "{% set d = {'b': 1, 'a': 2, 'b': 3, 'items': 4} %}{{ d.keys() | list }} "
    "{{ d.values() | join(',') }} {{ d | items | first }} {{ d.get('z') }} {{ d.get('z', 5) }} "
    "{{ d['items'] }} {{ d.items == 4 }} {% for k in d %}{{ k }}{% endfor %}",
    "list_filters": "{% set l = [{'n': 1, 'k': {'v': 'a'}}, {'n': 0, 'k': {'v': 'b'}}] %}"
    "{{ l | selectattr('n') | map(attribute='k.v') | list }} {{ l | rejectattr('n') | list }} "
    "{{ [1, 2, 3] | reject('equalto', 2) | reverse | join }} {{ ['a '] | map('trim') | list }} "
    "{{ [0, 1, 2] | select('in', [0, 2]) | list | last }}",
    "printing": r"""{{ [none, true, 2.0, "it's", 'a"\'', '\n\x00\xa0é\u200b\\', (1,), ()] }}""",
    "tojson": r"{% set d = {'z': ['é😀<\x01\x7f\"\n', 1.0, none, false], 'a': {}, 'e': []} %}"
    "{{ d | tojson }} {{ d | tojson(indent=2) }} {{ d | tojson(ensure_ascii=true) }} "
    "{{ d | tojson(separators=(',', ':'), sort_keys=true) }} {{ [1] | tojson(indent=0) }}",
    "ordering": "{% set d = {'b': 1, 'C': 0, 'a': 2} %}{{ d | dictsort }} {{ d | dictsort(true) }} "
    "{{ d | dictsort(by='value', reverse=true) }} {{ ['b', 'A', 'a'] | sort }} "
    "{{ [{'n': 2}, {'n': 1}] | sort(attribute='n') }} {{ ['a', 'A', 'b'] | unique | list }} "
    "{{ [2, 3, 1] | min }} {{ ['b', 'C'] | max }}",
    "integer_keys": "{% set d = {9: 'a', 0: 'b', '': 'c'} %}{{ d[0] }}{{ d[''] }}{{ d[1] }} "
    "{{ d }} {{ 9 in d }} {{ d | tojson }} {{ {2: 0, 10: 1} | dictsort }} {{ {1: 2} == {3: 2} }}",
    "text_filters": "{{ ' 12 ' | int }} {{ '-2.7' | int }} {{ 'x' | int(5) }} {{ 3.9 | int }} "
    r"{{ none | int }} {{ 'a_b c-dE (f' | title }} {{ 'a\n\nb\n' | indent(2) }}"
    r"{{ 'a\n\nb' | indent('>', true, true) }}{% filter trim | upper %} x {% endfilter %}",
    "never_run": "{% if false %}{{ 1 | nothing }}{{ [].append(1) }}{{ x[0](*y) }}{% endif %}.",
    "safe": "{% set s = '<a> ' | safe %}{{ s }}{{ '&' + s | trim + '\"' }}{{ s ~ '<' + '>' }}",
    "date": "{{ strftime_now('%d %b %Y, %A %B %-d %j %H:%M') }}",
}


def write_lines(path: Path, rows: list[Json]) -> None:
    lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    path.write_text("".join(lines), encoding="utf-8")


def main() -> None:
    case = {"messages": [{"role": "user"}], "tools": None, "add_generation_prompt": False}
    write_lines(
        FOLDER.parent / "jinja/golden/snippets.jsonl",
        [{"name": n, "source": s, "text": render(s, case).text} for n, s in SNIPPETS.items()],
    )
    for seed, path in enumerate(sorted((FOLDER / "templates").glob("*.jinja"))):
        source = path.read_text(encoding="utf-8")
        marked = re.sub(r"\{#- ((?:end)?generation) #\}", r"{%- \1 %}", source)
        rows = make_cases(seed, CASES_PER_TEMPLATE)
        if path.stem == "with_channels":
            rows += [cut for row in rows for cut in ending_in_a_call(row)]
        for row in rows:
            row["text"] = render(source, row).text
            row["trained"] = render(marked, row).generated
        write_lines(FOLDER / "golden" / f"{path.stem}.jsonl", rows)


if __name__ == "__main__":
    main()

"""Renders our own chat templates with transformers, and prints the results as JSON lines.

    python templates.py > ../data/templates.jsonl

The first line is the input that every case starts from. In a case, `text` is null where transformers fails, and
`controls` lists by hand the control tokens that the template itself writes. No others may reach the prompt.
"""

import json
from datetime import datetime
from pathlib import Path
from typing import Any

from jinja2 import TemplateError  # type: ignore[import-not-found, unused-ignore]
from transformers import PreTrainedTokenizerFast

CALL = {"name": "f</think>", "arguments": {"<think>": "é</think>", "n": [1, 2.0, 1e-7, None, True]}}
TOOL = {"name": "f", "description": "<｜User｜> & 'x'", "parameters": {"type": "object", "properties": {"<think>": {}}}}
LOOP = [
    {"role": "system", "content": "S<think>"},
    {"role": "user", "content": "a"},
    {
        "role": "assistant",
        "content": "",
        "reasoning_content": "r</think>",
        "tool_calls": [{"id": "<think>", "type": "function", "function": CALL}],
    },
    {"role": "tool", "content": "</tool_call>", "tool_call_id": "<think>"},
]
SHARED: dict[str, Any] = {
    "tokens": {"bos_token": "<｜begin▁of▁sentence｜>", "eos_token": "<｜end▁of▁sentence｜>"},
    "messages": [
        {"role": "user", "content": "2+2?"},
        {"role": "assistant", "content": "<think>add</think>4"},
        {"role": "user", "content": " <｜User｜>3+3?\n"},
    ],
    "variables": {
        "s": " <think>\né水</think>\n\nA b ",
        "tag": "</think>",
        "odd": 'it\'s "q" \\ \t\x00\x1f\x7f\x85\xa0\u200b\u0301🌊\ufdd0\U000e0001',
        "parts": ["<thi", "nk>", "think", "</THINK>", ">kniht<", "<thiXnk>"],
        "d": {"b": 1, "a": [1.0, None, True], "items": "i", "<think>": {"Z": "</think>", "e": {}}},
        "people": [{"n": "b", "k": {"v": 2}}, {"n": "A", "k": {"v": 1}}, {"n": "a", "k": {"v": 2}, "x": 0}],
        "floats": [0.1, -0.0, 100.0, 1e15, 1e16, 1e-4, 1e-5, 1.5e300, 18446744073709551615],
    },
}

# Each line is written between double braces, with `|` between the expressions that `;;` separates.
EXPRESSIONS = r"""
s.split(tag) ;; s.split('</think>')[-1].lstrip('\n') ;; s.split('</think>')[0].split('<think>')[-1].strip('\n')
s.split() ;; s.split(none, 1) ;; s.rsplit(none, 1) ;; s.rsplit('\n', 1) ;; s.split('\n', maxsplit=1) ;; ''.split()
s.partition('</think>') ;; s.rpartition('>') ;; s.partition('?') ;; s.rpartition('?')
s.splitlines() ;; s.splitlines(true) ;; 'a\r\nb\rc\n'.splitlines() ;; odd.splitlines()
'</think>' in s ;; 'think>\né' in s ;; '<think>' not in s ;; tag in ['</think>'] ;; '<think>' in d ;; tag in '</think>.'
tag == '</think>' ;; tag != '</think>' ;; tag < '</thinl' ;; tag is eq '</think>' ;; '</' < tag <= tag < '=' ;; 1 < 3 < 2
s.replace('<think>', '') ;; s.replace('>', ']', 1) ;; s | replace('</think>', '!') ;; tag.replace('', '-')
s.strip().startswith('<think>') ;; s.startswith(('x', '<think>'), 1) ;; s.endswith('</think>', 0, -6) ;; s.endswith('x')
s | length ;; odd | length ;; s[1:8] ;; s[-14:-6] ;; s[9] ;; s[-2] ;; s[99] ;; s[::-1] ;; s[1:20:3] ;; s[8:0:-2] ;; s[5:2]
s.find('</think>') ;; s.rfind('>') ;; s.find('<', 2) ;; s.find('?') ;; s.index('水') ;; s.rindex('<') ;; s.count('think>')
s | trim ;; s.rstrip() ;; tag | trim('<>') ;; tag.removeprefix('</') ;; tag.removesuffix('>') ;; '\x1f a\x1c'.strip()
s | upper ;; s | lower ;; s | title ;; s.title() ;; s.swapcase() ;; "it's a-b" | title ;; 'ab CD' | capitalize
'Straße'.casefold() ;; tag.center(13, '*') ;; 'ab' | center(5) ;; tag.ljust(9) ;; tag.rjust(9, '.') ;; '-4'.zfill(4)
'12'.isdigit() ;; ''.isalpha() ;; 'é1'.isalnum() ;; ' \n'.isspace() ;; 'a1'.islower() ;; 'A' is upper ;; s.isascii()
tag | list ;; tag | first ;; tag | last ;; tag | reverse ;; tag * 2 ;; 2 * [tag] ;; tag | list | join ;; s | wordcount
s | indent ;; s | indent(2, true, true) ;; 'a\n' | indent('>') ;; s | truncate(12, leeway=0) ;; s | truncate(11, true, '')
parts[0] + parts[1] ;; parts[0] ~ parts[1] ;; parts[:2] | join ;; ''.join(parts[:2]) ;; parts[0] ;; '<' + parts[2] + '>'
parts[3] | lower ;; parts[4] | reverse ;; parts[4][::-1] ;; parts[5].replace('X', '') ;; parts[5][:4] + parts[5][5:]
parts[0] + 'nk>' ;; '<thi' + parts[1] ;; '<%s>' % parts[2] ;; '<{}>'.format(parts[2]) ;; parts[2].join('<>')
'%s %r %5.1f %03d %% %-4s|' % (tag, tag, 2.25, 7, 'é') ;; '%(b)s' % d ;; '%s' % [1] ;; '%s-%d' | format(none, 2.7)
'{} {!r} {{}}'.format(tag, tag) ;; '{1:>4}{0:.2f}{x[a][0]}{x.b}'.format(1, 'é', x=d) ;; '{b}'.format_map(d)
'{:*^10.4}|{:9s}|{:>5,}'.format(s, tag, 1000) ;; '%9.3s|%x|%c%s' % (tag, 255, 60, 'think>')
none ;; true ;; 1 == 2 ;; floats ;; d ;; [odd, "it's"] ;; (1,) ;; () ;; {1: (2, none)} ;; d.keys() ;; {'a': 1}.items()
none ~ 1e-7 ~ [true] ~ nothing ;; d | string ;; none | string ;; none | trim ;; 1e21 | string ;; floats | join(',')
d | tojson ;; floats | tojson ;; odd | tojson ;; odd | tojson(ensure_ascii=true) ;; 'é' | tojson(true) ;; (1, []) | tojson
d | tojson(indent=2) ;; d | tojson(indent='\t', sort_keys=true) ;; [1, [2]] | tojson(indent=0) ;; {1: 2, none: 3} | tojson
d | tojson(separators=(',', ':')) ;; d | tojson(indent=1, separators=[';', '=']) ;; d | tojson(indent=none)
d.b ;; d['items'] ;; d.items is callable ;; d['keys'] is defined ;; d.get('x') ;; d.get('x', 3) ;; d['<think>'].Z
d | list ;; d.values() | list ;; d | items | list ;; d | dictsort ;; {'a': 2, 'b': 1} | dictsort(by='value') ;; d.copy() == d
d.a.0 ;; d.a[-1] ;; d.a[3] is defined ;; d.a.index(none) ;; d.a.count(1) ;; d.a[::-1] ;; d.a + [2] ;; d | attr('b')
dict(a=1) ;; dict({'a': 1}, b=2) ;; dict([('a', 1)]) ;; dict(**d) | length ;; range(*[5, 0, -2]) | list ;; range(2) | list
people | map(attribute='k.v') | list ;; people | map(attribute='x', default=5) | list ;; parts | map('trim', '<>') | list
people | selectattr('x', 'defined') | list ;; people | rejectattr('k.v', 'eq', 2) | list ;; d.a | select | list
[1, 2, 3] | reject('odd') | list ;; parts | select('in', '<think>') | list ;; 'y' if [] | select else 'n' ;; none | map('e') | list
people | sort(attribute='n') ;; people | sort(attribute='k.v,n', reverse=true) ;; ['b', 'a', 'B'] | sort(case_sensitive=true)
['a', 'A', 'b'] | unique | list ;; people | max(attribute='k.v') ;; ['b', 'A', 'a'] | min ;; people | sum('k.v', 1) ;; [] | max
people | groupby('n') ;; (people | groupby('k.v'))[1].grouper ;; range(5) | batch(2, 0) | list ;; range(5) | slice(3, 9) | list
people | join('/', attribute='n') ;; [1, 2] | reverse | list ;; [] | first is defined ;; nothing | length ;; nothing | items | list
nothing | default('x') ;; none | default('x') ;; '' | d('x', true) ;; nothing | default ;; nothing | default(none) ;; 1 if false
'42' | int ;; '4.9' | int ;; 'x' | int(7) ;; '0x1f' | int(base=16) ;; -2.9 | int ;; none | int ;; '1e3' | float ;; 'x' | float
2.5 | round ;; 2.675 | round(2) ;; 25 | round(-1) ;; 2.1 | round(0, 'ceil') ;; 2.19 | round(1, 'floor') ;; -3 | abs
7 / 2 ;; 4 / 2 ;; -7 // 2 ;; 7 % -3 ;; -7.5 // 2 ;; -7.5 % 2 ;; 2 ** 70 ;; 2 ** -1 ;; true + 1 ;; 1 == 1.0 ;; 1 - 0.5 ;; [1] < [1, 0]
0 or '' or 'x' ;; 1 and [] ;; not nothing ;; not 1 == 2 ;; nothing == none ;; 'a' in nothing ;; none.x is defined ;; [1] == (1,)
[s, d, [], none, 1, nothing] | map('string') | list | length ;; [s, d, [], none, 1, nothing] | select('iterable') | list | length
s is sequence ;; d is sequence ;; none is iterable ;; true is number ;; true is integer ;; 1 is float ;; d is mapping ;; 1 is true
0 is false ;; 0 is sameas false ;; d is sameas d ;; 6 is divisibleby 3 ;; 'trim' is filter ;; 'x' is test ;; none is not none
tag | e ;; tag | e | e ;; tag | safe + '&' ;; '"' + (tag | safe) ;; (tag | safe) ~ '&' ;; tag | safe | forceescape
'a' 'b' ;; '\u00e9\x41\101\'' ;; '\d' ;; 1_000 ;; 0x10 ;; True ;; None ;; [1, 2,] ;; -1 | abs ;; -2 ** 2 ;; 1 + 2 ~ 3 if 0 else 4
tools ;; documents ;; tools is defined ;; add_generation_prompt ;; pad_token is defined ;; strftime_now is defined ;; messages
nothing.x
d.x.y
s + 1
nothing + 'a'
nothing | tojson
d | tojson(width=1)
1 < 'a'
1 // 0
1 in s
s.index('?')
range(100001)
[1, 'a'] | sort
"""

STATEMENTS = [
    "{% for m in messages %}[{{ m.content.split('</think>')[-1] }}]{% endfor %}",
    "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}",
    "a {%- generation -%} {% set x = 1 %}b\n  {% endgeneration %}\n{{ x }}{{ '{% generation %}' }}{# generation #}",
    "{% set generation = 1 %}{{ generation }}{% raw %}{% generation %}{% endraw %}",
    "a\r\n  {% if true %}\r\n b\r {%+ endif +%}\n  {# c #}\n  {{ 'd\r\n' }} \n{{- 'e' }}\n\n",
    "{% for i in range(9) %}{% if i is odd %}{% continue %}{% elif i > 5 %}{% break %}{% endif %}{{ i }}{% endfor %}",
    (
        "{% for i in [1, 2] %}{% for j in [1, 2] %}{% with k = j %}{% if k > i %}{% break %}{% endif %}{% endwith %}"
        "{{ j }}{% endfor %}{{ loop.index }};{% endfor %}"
    ),
    (
        "{% for c in 'aabc' if c != 'c' %}{{ [loop.index0, loop.revindex, loop.revindex0, loop.first, loop.last, "
        "loop.length, loop.previtem, loop.nextitem, loop.cycle(1, 2), loop.changed(c)] }}{% endfor %}"
    ),
    "{% for x in nothing %}a{% else %}b{% endfor %}{% for k, (v, w) in [(1, 'ab')] %}{{ (k, v, w) }}{% endfor %}",
    "{% for x in [1, [2, [3]]] recursive %}{{ loop(x) if x is iterable else (x, loop.depth) }}{% endfor %}",
    (
        "{% set x = 0 %}{% set n = namespace(x=0) %}{% for i in [1, 2] %}{% set x = x + i %}{% set n.x = n.x + i %}"
        "{{ x }}{% endfor %}{{ x }}{{ n.x }}{{ n['x'] }}{{ i }}{% if true %}{% set a, b = 1, 2 %}{% endif %}{{ b }}"
    ),
    (
        "{% macro f(a, b=a ~ '!', c=none) %}{{ [a, b, c, late, i, varargs, kwargs] }}{% endmacro %}{% set late = 1 %}"
        "{% for i in [1] %}{{ f(tag) }}{{ f(1, c=3, e=5) }}{{ f(1, 2, 3, 4) }}{% endfor %}"
    ),
    "{% macro f(x) %}{% for k in x %}{{ k }}({{ f(x[k]) if x[k] is mapping }}){% endfor %}{% endmacro %}{{ f(d) }}",
    "{% macro f() %}[{{ caller(tag) }}]{% endmacro %}{% call(x) f() %}{{ x }}{% endcall %}",
    "{% set x %}{{ parts[0] }}{{ parts[1] }}{% endset %}{{ x }}{{ x | length }}{{ x == '<think>' }}",
    "{% set x | upper | trim %} a {% endset %}{{ x }}{% filter lower | replace('x', '') %}{{ parts[5] }}{% endfilter %}",
    "{% for c in tag %}{{ c }}{% endfor %}{% for p in parts[:2] %}{{ p }}{% endfor %}",
    "{% set c = cycler('a', 'b') %}{% set j = joiner() %}{% for _ in range(3) %}{{ j() }}{{ c.next() }}{% endfor %}",
    "{% if helper is defined %}{{ helper() }}{% elif s.date is defined %}{{ s.date() }}{% endif %}",
    (
        "{% set n = namespace(a=tag, b=[1]) %}{% set n.a = n.a + '-' %}{% set old = n.a %}{% set n.a = n.a ~ 1 ~ n.a %}"
        "{% set n.a = n.a + (tag | safe) %}{% set n.b = n.b + [n.b] %}{% set n.c = 2 * 3 + 1 %}{{ old }}{{ n.a }}"
        "{{ n.b }}{{ n.c }}"
    ),
    "{% autoescape false %}{{ tag }}{% endautoescape %}{% if false %}{{ s | shout }}{% include 'x' %}{% endif %}",
    "{% block b %}a{% endblock %}{% if s: %}b{% endif %}{% for x in s: %}{% break %}{% else %}c{% endfor %}",
    "{{ '\\U0001F30A \\a \\v \\/ \\\\/ \\\nb' }}",
    "{% if messages | length > 2 %}{{ raise_exception('too long') }}{% endif %}",
]

THINK, END, USER = "<think>", "</think>", "<｜User｜>"
HERMES = (
    "{{ tools | tojson }}{% for m in messages %}{{ m }}{% for c in m.tool_calls %}<tool_call>{{ c.function.name }}"
    "{% for k, v in c.function.arguments | items %}{{ k }}={{ v }}{% endfor %}</tool_call>{% endfor %}{% endfor %}"
)
NAMED = [{"name": "tool_use", "template": HERMES}, {"name": "default", "template": "plain"}]
OPEN = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "<think>Once \n"}]
WITH_TOOLS = {"messages": LOOP, "tools": [{"type": "function", "function": TOOL}]}
CASES: list[dict[str, Any]] = [
    {"template": "{{ bos_token }}{{ (eos_token + tag) | trim }}", "controls": list(SHARED["tokens"].values())},
    {"template": "{{ bos_token }}", "variables": {"bos_token": THINK}},
    {"template": "{{ '<｜' + messages[0].role | capitalize + '｜>' }}{{ '<thi' }}nk>", "controls": [USER, THINK]},
    {"template": "{{ s.replace('</think>', '<｜User｜>') }}{{ '<think>'.join(parts[:2]) }}", "controls": [USER, THINK]},
    {"template": "{{ '<think>{}</think>'.format(tag) }}{{ '<think>%s' % tag }}", "controls": [THINK, END, THINK]},
    {"template": "{{ ['<think>', tag] }}{{ {'</think>': tag} | tojson }}", "controls": [THINK, END]},
    {
        "template": "{% macro f(x) %} <think>{{ x }}</think> {% endmacro %}{{ f(tag) | trim | indent }}"
        "{{ f(tag).split('k>', 1)[1] }}{{ f(tag)[1:] | lower }}",
        "controls": [THINK, END, END, THINK, END],
    },
    {
        "template": "{% for m in messages if '</think>' in m.content %}{% set r, c = m.content.split('</think>') %}"
        "<think>{{ r.split('<think>')[-1] }}</think>{{ c }}{% endfor %}",
        "controls": [THINK, END],
    },
    {"template": "{% for x in documents %}{{ x.text }}{% endfor %}", "variables": {"documents": [{"text": END}]}},
    {"template": "{{ add_generation_prompt }}", "variables": {"add_generation_prompt": False}},
    {"template": HERMES, **WITH_TOOLS, "controls": ["<tool_call>", "</tool_call>"]},
    {"template": NAMED, **WITH_TOOLS, "controls": ["<tool_call>", "</tool_call>"]},
    {"template": NAMED},
    {"template": "{% for m in messages %}{{ m.content }}.{% endfor %}", "messages": OPEN, "continues": True},
    {"template": "{% for m in messages %}{{ m.content | trim }}.{% endfor %}", "messages": OPEN, "continues": True},
    {"template": "{{ messages[0].content }}", "messages": OPEN, "continues": True},
]
TIME = datetime(2026, 3, 7, 9, 5, 2, 4000)
TIME_FORMATS = ["%Y-%m-%d", "%d %b %Y", "%A, %B %-d, %Y", "%e %I:%M:%S %p %j %y", "%c|%x|%X", "%f[%z%Z]%%z %F %T"]


def render(tokenizer: Any, case: dict[str, Any]) -> str | None:
    template, continues = case["template"], case.get("continues", False)
    tokenizer.chat_template = template if isinstance(template, str) else {t["name"]: t["template"] for t in template}
    variables = {"add_generation_prompt": not continues, **case.get("variables", SHARED["variables"])}
    try:
        return tokenizer.apply_chat_template(
            case.get("messages", SHARED["messages"]),
            tools=case.get("tools"),
            continue_final_message=continues,
            tokenize=False,
            **variables,
        )
    except (TemplateError, ArithmeticError, TypeError, ValueError):
        return None


def main() -> None:
    file = Path(__file__).parent.parent / "data/tiny-v4/tokenizer.json"
    tokenizer = PreTrainedTokenizerFast(tokenizer_file=str(file), **SHARED["tokens"])
    lines = EXPRESSIONS.strip().splitlines()
    templates = ["|".join(f"{{{{ {part} }}}}" for part in line.split(" ;; ")) for line in lines] + STATEMENTS
    times = {pattern: TIME.strftime(pattern) for pattern in TIME_FORMATS}
    print(json.dumps({**SHARED, "time": TIME.isoformat(), "times": times}))
    for case in [{"template": template} for template in templates] + CASES:
        print(json.dumps({**case, "text": render(tokenizer, case)}))


if __name__ == "__main__":
    main()

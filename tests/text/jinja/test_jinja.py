"""The interpreter against jinja2, as Transformers sets it up."""

import itertools
import random

from text.chat.chat_cases import run_driver
from transformers.utils.chat_template_utils import _compile_jinja_template

VARIABLES = {
    "s": " \u00a0Héllo, wörld-ß 😀 a<b>&'\"\\\t\x01\u200b\n",
    "lines": "one\r\n\ntwo three\n",
    "n": [3, -1, 2.5, 0, 10],
    "words": ["b", "A", "a", "C"],
    "d": {"b": "é<", "a": 1.0, "items": None, "C": {"e": [], "f": {}, "g": [True, 1e22, 1e-5]}},
    "wide": {f"k{i}": i for i in range(40)},
    "people": [{"n": "Bo", "age": 30, "x": {"y": 1}}, {"n": "al", "age": 9, "x": {"y": 0}}],
    "huge": 2**64 - 1,
}

EXPRESSIONS = r"""
{'b':'é<','a':1.0}|tojson ¦ d|tojson(ensure_ascii=False) ¦ s|tojson ¦ s|tojson(true)
d|tojson(ensure_ascii=True, sort_keys=True, separators=(',',':')) ¦ d|tojson(indent=2)
d|tojson(indent='\t') ¦ d|tojson(indent=0) ¦ {1: 2, none: 3, false: (4,)}|tojson ¦ nope|tojson
d ¦ [s, "it's", 'a"b', '\x7f\xad'] ¦ (1,) ¦ () ¦ (1, 2) ¦ huge ¦ huge|tojson ¦ [nope] ¦ nope
[1e15, 1e16, 0.0001, 0.00001, 100.0, 1.5e300, 0.1 + 0.2, 1_000] ¦ 'a' "b" '\101\u00e9\q\\'
2 ** 3 ** 2 ¦ -2 ** 2 ¦ 2 ** -1 ¦ 1 + 2 * 3 ~ 4 ¦ 1 ~ 2 + 3 ¦ -n[1]|abs ¦ not 1 == 2 ¦ 1 < 2 < 2
3 > 2 > 1 ¦ 1 if 0 ¦ 1 if 0 else 2 if 0 else 3 ¦ '' or 0 or 'x' ¦ 1 and [] and 2 ¦ 1 not in n
d.items is callable ¦ d['items'] ¦ d.C['items'] is defined ¦ d.nope ¦ d.nope.more ¦ none.x ¦ n.1
people.0.x.y ¦ n[9] ¦ n[-1] ¦ s[3] ¦ s[-8] ¦ s[::-1] ¦ s[2:-3:3] ¦ n[3:0:-2] ¦ n[-99:99] ¦ n[::0]
wide.k33 ¦ 'k39' in wide ¦ wide.get('no', 1) ¦ d.get('no') ¦ d.keys()|list ¦ d.values()|list
d.items()|list ¦ d.update({}) ¦ n.append(1) ¦ n.pop() ¦ n.index(0) ¦ n.count(3) ¦ s.__class__
s.strip() ¦ s.lstrip(' \xa0H') ¦ s.rstrip('\n\u200b') ¦ s.upper() ¦ s.lower() ¦ s.title()
s.split() ¦ s.split(none, 1) ¦ s.rsplit(none, 2) ¦ s.split('l') ¦ s.rsplit('l', 1) ¦ ''.split('a')
'aaa'.rsplit('aa') ¦ s.split('') ¦ lines.splitlines() ¦ lines.splitlines(true) ¦ s.count('l')
s.replace('l', 'LL', 2) ¦ 'aé'.replace('', '-') ¦ s.find('w') ¦ s.rfind('l') ¦ s.find('l', 6)
s.index('zz') ¦ s.partition(', ') ¦ s.rpartition('zz') ¦ s.startswith(('x', ' ')) ¦ s.endswith('')
'abc'.startswith('b', 1) ¦ 'abc'.removeprefix('a').removesuffix('c') ¦ '-'.join(words) ¦ '-'.join(n)
'é'.center(4, '*') ¦ 'ab'.center(5) ¦ 'é'.ljust(3) ¦ 'é'.rjust(3, '0') ¦ 'éA'.capitalize()
['12'.isdigit(), 'é'.isalpha(), 'a1'.isalnum(), ''.isspace(), 'a1'.islower(), '1'.isupper()]
'{} {x} {{}} {}'.format(1, d, x=s) ¦ '{1}{0:.2f}{2:03d}'.format(0.5, 'a', 7) ¦ '{}'.format()
'%s|%5s|%-3s|%r|%%' % (n, 'é', 1, 'q') ¦ '%03d %.2f %x' % (5, 2.345, 255) ¦ '%(a)s' % d
'%s-%s'|format(1, 2) ¦ s|title ¦ s|capitalize ¦ s|trim ¦ 'xax'|trim('x') ¦ s|length ¦ s|e
'<' + s|safe + '>' ¦ '<' ~ s|safe ¦ (s|safe|trim) + '<' ¦ lines|indent ¦ lines|indent(2, true, true)
s|wordcount ¦ 'one two three four'|truncate(9, leeway=0) ¦ 'one two three'|truncate(7, true, '.', 0)
1|replace(1, 2) ¦ ' 42 '|int ¦ '4.7'|int ¦ 'x'|int(7) ¦ 'ff'|int(base=16) ¦ none|int ¦ '1e3'|float
2.5|round ¦ 2.675|round(2) ¦ 2.1|round(0, 'ceil') ¦ 1250|round(-2) ¦ 3|round ¦ 'a'|center(4)
nope|default('x') ¦ none|d('x') ¦ ''|default('x', true) ¦ nope|length ¦ nope|list ¦ nope|items|list
n|sort ¦ words|sort ¦ words|sort(true, true) ¦ people|sort(attribute='n') ¦ d|dictsort ¦ n|sum
wide|dictsort(by='value', reverse=true)|first ¦ n|min ¦ words|max ¦ people|max(attribute='age')
[]|min ¦ words|unique|list ¦ n|reverse|list ¦ s|reverse ¦ s|first ¦ n|last ¦ []|first ¦ d|first
n|join(', ') ¦ people|join(attribute='x.y') ¦ n|batch(2)|list ¦ n|batch(3, 'x')|list ¦ 'ab'|list
people|map(attribute='z', default=0)|list ¦ words|map('replace', 'a', '_')|list ¦ n|select|list
n|reject('lt', 2)|list ¦ people|selectattr('x.y')|list ¦ people|rejectattr('n', 'in', ['al'])|list
none|selectattr('a')|list ¦ 'yes' if []|select ¦ people|sum(attribute='age', start=1) ¦ 1|nope
range(3)|list ¦ range(5, 0, -2)|list ¦ dict(d, z=1) ¦ dict([(1, 2)]) ¦ namespace({'a': 1}, b=2).a
6 is divisibleby 3 ¦ 3 is not odd ¦ n is sameas n ¦ 1 is in n ¦ 'a' is lower ¦ 1 is eq(1.0)
strftime_now('%Y') ¦ raise_exception('no') ¦ nope() ¦ {'a': {'b': 1}} ¦ 1, 2
"""

STATEMENTS = [
    "{% set a = 1 %}{% for i in n %}{{ a }}{% set a = i %}{{ a }}{% endfor %}{{ a }}",
    "{% if 1 %}{% set a, b = 1, 2 %}{% endif %}{{ b }}{% with a = 5, c = a %}"
    "{{ a, c }}{% endwith %}",
    "{% set a, b = n %}",
    "{% set d.a = 1 %}",
    "{% if 0 %}a{% elif none %}b{% elif 2 %}c{% else %}d{% endif %}{% if 0 %}"
    "{{ 1|nope }}{% endif %}",
    "{% for i in n if i > 0 %}{{ [loop.index, loop.index0, loop.revindex, loop.revindex0,"
    " loop.first, loop.last, loop.length, loop.previtem, loop.nextitem, loop.cycle('a', 'b'),"
    " loop.changed(i > 2.7)] }}{% endfor %}",
    "{% set c = namespace(on=true) %}{% for i in n if c.on %}"
    "{{ i }}{% set c.on = i > 0 %}{% endfor %}",
    "{% for i in n %}{% if i < 0 %}{% continue %}{% elif not i %}{% break %}{% endif %}{{ i }}"
    "{% endfor %}{% for i in nope %}a{% else %}b{% endfor %}",
    "{% for i in none %}{% endfor %}",
    "{% break %}",
    "{% for k, (a, b) in [(1, 'xy')] %}{{ k, a, b }}{% endfor %}"
    "{% for k in d %}{{ k }}{% endfor %}",
    "{% for i in [1, [2, [3]]] recursive %}"
    "{{ loop(i) if i is iterable else loop.depth }}{% endfor %}",
    "{% macro m(a, b=a ~ '!') %}{{ a, b, later, i }}{% endmacro %}{% set later = 1 %}"
    "{% for i in 'x' %}{{ m(1) }}{{ m(b=2) }}{% endfor %}",
    "{% macro m() %}{{ varargs, kwargs }}{% endmacro %}{{ m(1, a=2)|length }}",
    "{% macro f(k) %}{{ f(k - 1) ~ k if k }}{% endmacro %}{{ f(50) }}",
    "{% macro m() %}[{{ caller(1) }}]{% endmacro %}{% call(x) m() %}{{ x }}{% endcall %}",
    "{% set t | upper | trim %} a {% set u = 1 %}{% endset %}{{ t, u }}",
    "{% filter replace('a', 'b') | upper %}a{% generation %}c{% endgeneration %}{% endfilter %}",
    "{% set comma = joiner() %}{% for i in n %}{{ comma() }}{{ i }}{% endfor %}",
    "a\n  {% raw %}\n{{ b }} {% if %}\n  {% endraw %}\nc {%- raw -%} d {%- endraw -%} e",
    "{{ '}}' }}{{ {1: {2: 3}} }}{ {{- 1 }}}{# {{ #}\r\n\r\n",
]

OPERANDS = "0 1 -7 2.0 -2.5 true none '' 'a' 'ab' [] [1] [1,'a'] (1,) {} {'a':1} nope".split()
OPERATORS = "+ - * / // % ~ == != < >= in and or".split()
TESTS = (
    "defined undefined none boolean true false integer float number string mapping iterable"
    " sequence callable"
).split()


def compare(bin_dir, sources, lenient=False):
    """If `lenient`, what fails in jinja2 may render here."""
    jobs = [{"template": source, "variables": VARIABLES} for source in sources]
    differences = []
    for source, answer in zip(sources, run_driver(bin_dir, jobs), strict=True):
        try:
            expected = _compile_jinja_template(source).render(VARIABLES)
        except Exception:
            expected = answer.get("text") if lenient else None
        if answer.get("text") != expected:
            differences.append((source, expected, answer.get("text", answer.get("error"))))
    assert not differences, "\n".join(map(str, differences))


def test_expressions(bin_dir):
    expressions = [part for line in EXPRESSIONS.strip().split("\n") for part in line.split("¦")]
    compare(bin_dir, ["{{ " + expression + " }}" for expression in expressions])


def test_statements(bin_dir):
    compare(bin_dir, STATEMENTS)


def test_operators_on_every_pair_of_types(bin_dir):
    triples = itertools.product(OPERANDS, OPERATORS, OPERANDS)
    compare(bin_dir, [f"{{{{ ({a}) {op} ({b}) }}}}" for a, op, b in triples], lenient=True)


def test_tests_of_every_type(bin_dir):
    compare(bin_dir, [f"{{{{ ({a}) is {test} }}}}" for a in OPERANDS for test in TESTS])


def test_whitespace_control(bin_dir):
    chooser = random.Random(1)

    def piece():
        left, right = (chooser.choice(["", "", "-", "+"]) for _ in range(2))
        tags = [f"{{%{left} set a = 1 {right}%}}", f"{{#{left} c {right}#}}"]
        tags.append(f"{{{{{left} 1 {right.replace('+', '')}}}}}")
        return chooser.choice([*tags, " ", "\t", "\n", "\n", "\r\n", "\r", "\u00a0", "x"])

    compare(bin_dir, ["".join(piece() for _ in range(10)) for _ in range(1000)])

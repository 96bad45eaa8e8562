"""The short cuts give what Jinja's own sandbox gives, and refuse what it refuses."""

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvgate.tokenize.sandbox import _SAFE_ATTRIBUTES, Sandbox

TEMPLATE = """
{% set ns = namespace(count=1, empty=none, _hidden=2, items=3) %}
{% macro shout(word, end="!") %}{{ word.role or word }}{{ end }}{{ caller() if caller }}{% endmacro %}
{% for m in messages %}{% set local = 1 %}BODY{% endfor %}
"""
MESSAGE = {"role": " user", "items": "hidden by the method", "_private": 1, "f": {"name": "a"}, "list": [1]}
HOLDERS = ["m", "m.role", "m.list", "m.absent", "loop", "ns", "shout", "none", "'text'"]
NAMES = [
    "role",
    "absent",
    "count",
    "empty",
    "_private",
    "_hidden",
    "_iterable",
    "__class__",
    "clear",
    "format",
]
NAMES += sorted(frozenset().union(*_SAFE_ATTRIBUTES.values()))


def outcome(environment, body):
    try:
        return environment.from_string(TEMPLATE.replace("BODY", body)).render(messages=[MESSAGE] * 2)
    except Exception as error:
        return repr(error)


@pytest.mark.parametrize("holder", HOLDERS)
def test_attributes_and_items(holder):
    body = "".join(f"{{{{ show({holder}.{name}) }}}} {{{{ show({holder}['{name}']) }}}}\n" for name in NAMES)
    ours, jinjas = Sandbox(), ImmutableSandboxedEnvironment()
    for environment in ours, jinjas:
        environment.globals["show"] = lambda value: type(value) if callable(value) else repr(value)
    assert outcome(ours, body) == outcome(jinjas, body)


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.f.name, m['f']['name'], m[m.f.name], m.list[0], m.list[:1], {'a': m.role}.a }}",
        "{{ m.absent.deeper }}",
        "{{ m.items() | list, m.get('role').strip().split(sep='s') }}",
        "{{ m.clear() }}",
        "{{ m.list.append(1) }}",
        "{{ '{0.__class__}'.format(m) }}",
        "{% set ns.f = '{0.__class__.__mro__}'.format %}{{ ns.f(m) }}",
        "{{ m.role.split(1, 2, 3) }}",
        "{{ shout(m), shout(m.role, end=m.f.name) }}",
        "{% call shout(m) %}{{ m.role }}{% endcall %}",
        "{% autoescape true %}{{ shout('<') }}{% endautoescape %}",
        "{% for n in messages if n.role == m.role %}{{ n.f.name }}{{ loop.cycle(1, 2) }}{% endfor %}",
        "{% block b scoped %}{% set a = 1 %}{{ m.role.strip() }}{{ range(2) | list }}{% endblock %}",
        "{% set obj = 5 %}{% set type = 6 %}{% set dict = 7 %}{{ m.role, obj, type, dict }}",
    ],
)
def test_calls_and_scopes(body):
    assert outcome(Sandbox(), body) == outcome(ImmutableSandboxedEnvironment(), body)

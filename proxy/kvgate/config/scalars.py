"""Turns the text of one value into the type that its key asks for."""

import re
from collections.abc import Mapping
from decimal import Decimal

from msgspec import inspect

from kvgate.config.errors import nearest

_NUMBER = re.compile(r"[-+]?(\d[\d_]{0,30}(\.\d*)?|\.\d+)(e[-+]?\d{1,2})?", re.IGNORECASE | re.ASCII)
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "0"), False
)
_BYTE_UNITS = {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024))
}
_UNITS: Mapping[str, Mapping[str, Decimal | int]] = {
    "bytes": _BYTE_UNITS,
    "s": {"ms": Decimal("0.001"), "s": 1, "m": 60, "min": 60, "h": 3600},
}
"""What may follow a number, by the last word of its key."""


def convert_scalar(text: str, kind: inspect.Type, key: str) -> object:
    """Raises ValueError, with what was expected."""
    if isinstance(kind, inspect.StrType):
        return _string(text, kind)
    text = text.strip()
    if isinstance(kind, inspect.IntType | inspect.FloatType):
        return _number(text, kind, _UNITS.get(key.rpartition("_")[2], {}))
    if isinstance(kind, inspect.BoolType):
        if text.lower() not in _BOOLEANS:
            raise ValueError("true or false")
        return _BOOLEANS[text.lower()]
    if isinstance(kind, inspect.EnumType):
        return _choice(text, {str(member.value): member for member in kind.cls})
    assert isinstance(kind, inspect.LiteralType), f"{key} has a type that the loader does not know"
    return _choice(text, {str(value): value for value in kind.values})


def _string(text: str, kind: inspect.StrType) -> str:
    if len(text) < (kind.min_length or 0):
        raise ValueError("some text")
    if kind.max_length is not None and len(text) > kind.max_length:
        raise ValueError(f"at most {kind.max_length} characters")
    if kind.pattern is not None and not re.search(kind.pattern, text):
        raise ValueError(f"text that matches {kind.pattern}")
    if not text.isprintable():
        raise ValueError("one line of printable text")
    return text


def _number(
    text: str, kind: inspect.IntType | inspect.FloatType, units: Mapping[str, Decimal | int]
) -> float:
    whole = isinstance(kind, inspect.IntType)
    bounds = {"above": kind.gt, "at least": kind.ge, "below": kind.lt, "at most": kind.le}
    limits = " and ".join(f"{words} {bound:g}" for words, bound in bounds.items() if bound is not None)
    expected = ValueError(f"{'a whole number' if whole else 'a number'}{', ' if limits else ''}{limits}")
    digits = _NUMBER.match(text)
    unit = text[digits.end() :].strip().lower() if digits else ""
    if not digits or (unit and unit not in units):
        raise expected
    exact = Decimal(digits[0].replace("_", "")) * units.get(unit, 1)
    number = int(exact) if whole else float(exact)
    if (
        (whole and (number != exact or abs(number) >= 1 << 63))
        or (kind.gt is not None and number <= kind.gt)
        or (kind.ge is not None and number < kind.ge)
        or (kind.lt is not None and number >= kind.lt)
        or (kind.le is not None and number > kind.le)
    ):
        raise expected
    return number


def _choice(text: str, choices: Mapping[str, object]) -> object:
    for name, value in choices.items():
        if name.lower() == text.lower():
            return value
    if len(choices) == 1:
        raise ValueError(next(iter(choices)))
    raise ValueError(f"one of {', '.join(choices)} (the nearest is {nearest(text, choices)})")

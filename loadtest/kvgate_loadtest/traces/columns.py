"""Rows of a table of lengths, as in the Azure, Mooncake and BurstGPT traces, turned into calls."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from kvgate_loadtest.call import SPAN_TOKENS, Call
from kvgate_loadtest.traces.cells import SECONDS_PER, TimeColumn, parse_count
from kvgate_loadtest.traces.table import Row, Table, column_key

T = TypeVar("T")


def _length_names(*stems: str) -> list[str]:
    forms = ("{}tokens", "num{}tokens", "{}toks", "{}tokencount", "{}length", "{}len", "{}")
    return [form.format(stem) for form in forms for stem in stems]


_INPUTS = [*_length_names("input", "prompt", "context", "prefill", "request"), "isl"]
_OUTPUTS = [*_length_names("output", "completion", "generated", "decode", "response", "answer"), "osl"]
_TIME_STEMS = ("timestamp", "arrivedat", "arrivaltime", "arrival", "time", "datetime", "createdat", "ts")
_TIMES = {stem + unit: unit for stem in _TIME_STEMS for unit in ("", *SECONDS_PER)}
_SPANS = "hashids"


@dataclass(frozen=True)
class Layout:
    """What the user says of a file. What is left out is detected."""

    input_column: str | None = None
    output_column: str | None = None
    time_column: str | None = None
    time_unit: str | None = None
    day_first: bool | None = None

    def lengths_in(self, columns: Collection[str]) -> tuple[str, str] | None:
        prompt = _pick(columns, self.input_column, _INPUTS)
        answer = _pick(columns, self.output_column, _OUTPUTS)
        return (prompt, answer) if prompt and answer else None


def _pick(columns: Collection[str], named: str | None, usual: Collection[str]) -> str | None:
    return next((name for name in ([column_key(named)] if named else usual) if name in columns), None)


def read_cell(row: Row, column: str, parse: Callable[[object], T]) -> T:
    cell = row.get(column)
    if cell is None or cell == "":
        raise ValueError(f"{column} is missing")
    try:
        return parse(cell)
    except ValueError as error:
        raise ValueError(f"{column} {str(cell)[:60]!r} {error}") from None


def parse_ids(cell: object) -> Sequence[int]:
    if isinstance(cell, str) and re.fullmatch(r"\[?[\d,;|\s]*\]?", cell.strip()):
        return [int(digits) for digits in re.findall(r"\d+", cell)]
    if isinstance(cell, list):
        return [parse_count(item) for item in cell]
    raise ValueError("is not a list of whole numbers")


class LengthRows:
    def __init__(self, table: Table, layout: Layout, skipped: Counter[str], *, read_times: bool) -> None:
        lengths = layout.lengths_in(table.columns)
        assert lengths, "the table was found by these columns"
        self._prompt, self._answer = lengths
        self._time = _pick(table.columns, layout.time_column, _TIMES) if read_times else None
        if read_times and not self._time:
            raise ValueError(
                f"no column {layout.time_column or 'of times'} among {', '.join(table.columns)}; "
                "pass --rate R for R requests a second, or name one with --time-column"
            )
        for column in (self._prompt, self._answer, self._time):
            if column and table.columns.count(column) > 1:
                raise ValueError(f"two columns are named {column}")
        decimal_comma = table.delimiter == ";"
        is_mooncake = _SPANS in table.columns or (not table.delimiter and self._prompt == "inputlength")
        self._count = partial(parse_count, decimal_comma=decimal_comma)
        self._times = TimeColumn(
            unit=layout.time_unit or _TIMES.get(self._time or ""),
            usual_unit="ms" if is_mooncake else None,
            day_first=layout.day_first,
            decimal_comma=decimal_comma,
        )
        self._skipped = skipped

    def calls(self, row: Row | None) -> list[Call]:
        if row is None:
            raise ValueError("not a JSON object")
        if str(next(iter(row.values()), "")).lower() in ("total", "sum"):
            raise ValueError("a row of totals is not a request; delete it")
        at_s = read_cell(row, self._time, self._times.seconds) if self._time else 0.0
        prompt_tokens = read_cell(row, self._prompt, self._count)
        answer_tokens = read_cell(row, self._answer, self._count)
        if not prompt_tokens or not answer_tokens:
            self._skipped["with no input or no output"] += 1  # how BurstGPT records a failure
            return []
        spans = read_cell(row, _SPANS, parse_ids) if row.get(_SPANS) else ()
        return [Call(at_s, prompt_tokens, answer_tokens, tuple(spans[: prompt_tokens // SPAN_TOKENS]))]

"""Flag values that carry a unit, and the flags that `plan` and `check` share."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])


# Older releases of click cannot subscript these base classes.
class Quantity(click.ParamType):  # type: ignore[type-arg]
    """A whole number, written with one of some suffixes."""

    def __init__(self, name: str, units: Mapping[str, int], example: str, bounds: tuple[int, int]) -> None:
        self.name = name
        self._units = units
        self._example = example
        self._least, self._most = bounds

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        match = re.fullmatch(r"(\d[\d_]{0,20}(?:\.\d+)?(?:e\d\d?)?) ?([A-Za-z]*)", str(value).strip())
        if not match or not (unit := self._units.get(match[2]) or self._units.get(match[2].lower())):
            self.fail(f"write it like {self._example}, not {value!r}", param, ctx)
        amount = round(float(match[1].replace("_", "")) * unit)
        if not self._least <= amount <= self._most:
            self.fail(f"{value!r} is out of range; write it like {self._example}", param, ctx)
        return amount


class Number(click.ParamType):  # type: ignore[type-arg]
    """Above zero and up to a limit. Unlike `click.FloatRange`, it refuses NaN."""

    name = "number"

    def __init__(self, most: float) -> None:
        self._most = most

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = click.FLOAT.convert(value, param, ctx)
        if not 0 < number <= self._most:
            self.fail(f"it must be above 0 and at most {self._most:g}, not {value}", param, ctx)
        return number


_BYTE_UNITS = {"b": 1} | {
    f"{prefix}{infix}b": base**power
    for power, prefix in enumerate("kmgt", start=1)
    for infix, base in (("", 1000), ("i", 1024))
}

# A bare 80 could be GB or GiB, so sizes of memory need their unit.
MEMORY = Quantity("size", _BYTE_UNITS, "80GB or 74.5GiB", (1 << 20, 1 << 50))
SPARE_MEMORY = Quantity("size", _BYTE_UNITS, "2GB or 1.5GiB", (0, 1 << 50))
BYTES = Quantity("size", _BYTE_UNITS | {"": 1}, "327680, 100kB or 320KiB", (1, 1 << 32))
# As in vLLM, k is 1000 and K is 1024.
TOKENS = Quantity(
    "tokens", {"": 1, "k": 1000, "K": 1024, "m": 10**6, "M": 1 << 20}, "32768 or 32K", (1, 1 << 30)
)
PARAMS = Quantity("count", {"": 1, "m": 10**6, "b": 10**9, "t": 10**12}, "70B or 135M", (10**4, 10**15))
COUNT = click.IntRange(1, 1 << 24)
GPUS = click.IntRange(1, 1024)


def _method(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    return None if value is None or value.lower() in ("none", "auto", "") else value.lower()


class _Dtype(click.Choice):  # type: ignore[type-arg]
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        """vLLM's log spells a dtype as PyTorch does."""
        return str(super().convert(str(value).removeprefix("torch."), param, ctx))


_SHARED = (
    click.option("--gpu", metavar="CARD", help="A card's name, such as H100-80GB."),
    click.option("--gpu-memory", type=MEMORY, help="Memory of one card, with its unit: 80GB, 79.2GiB."),
    click.option("--tp", "--tensor-parallel-size", "tp", type=GPUS, help="Tensor-parallel size."),
    click.option("--pp", "--pipeline-parallel-size", "pp", type=GPUS, help="Pipeline stages."),
    click.option(
        "--dtype",
        type=_Dtype(("auto", "bfloat16", "float16", "half", "float32", "float")),
        help="Of unquantized weights and activations.",
    ),
    click.option(
        "--quantization", "-q", callback=_method, help="fp8, awq, gptq, ... By default the checkpoint's own."
    ),
    click.option("--max-num-batched-tokens", type=TOKENS, help="Tokens in one step: the prefill chunk."),
    click.option("--max-num-seqs", type=COUNT, help="Sequences in one step."),
)


def engine_options(command: Command) -> Command:
    """The hardware, and the engine's flags that a running engine does not reveal."""
    for option in reversed(_SHARED):
        command = option(command)
    return command


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}

"""The flags and the reports that `loadtest` and `simulate` share."""

import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import click
from msgspec import inspect, structs
from rich.console import Console

from kvgate.config.convert import convert
from kvgate.config.errors import ConfigError
from kvgate.config.load import load_config
from kvgate.config.tree import read_file
from kvgate_loadtest.errors import LoadError
from kvgate_loadtest.experiment import DEFAULT_RAMP_GOODPUT, DEFAULT_SLO, Contender, Experiment, Ramp
from kvgate_loadtest.reports.summary import summarize
from kvgate_loadtest.reports.terminal import show_progress, show_results
from kvgate_loadtest.run import LONG_PROMPT_TOKENS
from kvgate_loadtest.traces.cells import SECONDS_PER
from kvgate_loadtest.traces.columns import Layout
from kvgate_loadtest.workloads.builtin import BUILT_IN
from kvgate_loadtest.workloads.capacity import Capacity
from kvgate_loadtest.workloads.load import Load, Shape, Source
from kvgate_loadtest.workloads.synthetic import Synthetic
from kvgate_policies.settings import Settings, Slo

F = TypeVar("F", bound=Callable[..., Any])

EPILOG = "\b\nWORKLOAD is a trace, a .yaml workload file, or one of:\n" + "\n".join(
    f"  {name:10} {streams.__doc__}" for name, streams in BUILT_IN.items()
)


class _Number(click.FloatRange):
    """A range that `nan` cannot slip through."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


class _Output(click.Path):
    """Checked before the run, so that a slip does not cost its results."""

    def __init__(self, *suffixes: str) -> None:
        super().__init__(dir_okay=False, writable=True, path_type=Path)
        self._suffixes = suffixes

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        path = cast(Path, super().convert(value, param, ctx))
        if path.suffix.lower() not in self._suffixes:
            self.fail(f"the name must end in {' or '.join(self._suffixes)}.", param, ctx)
        if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            self.fail(f"{path.parent} is not a folder that can be written to.", param, ctx)
        return path


POSITIVE = _Number(0, min_open=True)
COUNT = click.IntRange(1)

_OPTIONS = (
    click.argument("workload"),
    click.option("--seed", default=0, help="The same seed gives the same requests."),
    click.option("--duration", "duration_s", type=POSITIVE, help="Seconds of arrivals, in each run."),
    click.option("--start", "start_s", type=_Number(0), default=0.0, help="Seconds of a trace to skip."),
    click.option("--max-requests", type=COUNT, help="Stop after this many requests."),
    click.option("--rate", type=POSITIVE, help="Requests a second, in place of the workload's own times."),
    click.option("--scale", type=POSITIVE, default=1.0, help="Play the arrivals this many times faster."),
    click.option(
        "--ramp",
        type=click.Choice([ramp.value for ramp in Ramp]),
        is_flag=False,
        flag_value=Ramp.RATE.value,
        help="Raise the rate (the default) or the prompts' length until goodput falls.",
    ),
    click.option("--input-column", help="A trace's column of prompt tokens."),
    click.option("--output-column", help="A trace's column of answer tokens."),
    click.option("--time-column", help="A trace's column of arrival times."),
    click.option(
        "--time-unit", type=click.Choice(list(SECONDS_PER)), help="What a trace's numeric times count."
    ),
    click.option("--date-order", type=click.Choice(["dmy", "mdy"]), help="How to read 01/02/2024."),
    click.option("--pool-tokens", type=click.IntRange(256), help="The KV pool."),
    click.option("--context-tokens", type=click.IntRange(128), help="The context limit."),
    click.option("--prefill-rate", type=POSITIVE, help="Prompt tokens a second."),
    click.option("--step-ms", type=POSITIVE, help="The time between tokens on an idle engine."),
    click.option(
        "--config", type=click.Path(path_type=Path), help="A gate's config, for its `slo` and policy."
    ),
    click.option("--ttft-s", type=POSITIVE, help="The longest good wait for a first token. [default: 5]"),
    click.option(
        "--ttft-per-prompt-token-s", type=_Number(0), help="Added for each token. [default: 0.0015]"
    ),
    click.option(
        "--tpot-s", type=POSITIVE, help="The longest good mean time between tokens. [default: 0.25]"
    ),
    click.option("--stall-s", type=POSITIVE, help="The longest good gap in a stream. [default: 3]"),
    click.option(
        "--long-prompt-tokens", type=COUNT, default=LONG_PROMPT_TOKENS, help="Where long prompts begin."
    ),
    click.option("--min-goodput", type=_Number(0, 1), help="Exit 1 below this share. A ramp's goal, or 0.9."),
    click.option("--json", "as_json", is_flag=True, help="Print JSON on standard output."),
    click.option("--report", type=_Output(".html", ".htm"), help="Write a self-contained HTML page."),
    click.option("--plot", type=_Output(".png", ".svg"), help="Write the main plot as PNG or SVG."),
)


def shared_options(command: F) -> F:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


class _CannotRunError(click.ClickException):
    exit_code = 2  # 1 is kept for a missed threshold


@contextmanager
def user_errors() -> Iterator[None]:
    try:
        yield
    except (LoadError, ConfigError) as error:
        raise _CannotRunError(str(error)) from error


@dataclass(frozen=True)
class Options:
    workload: str
    seed: int
    duration_s: float | None
    start_s: float
    max_requests: int | None
    rate: float | None
    scale: float
    ramp: str | None
    input_column: str | None
    output_column: str | None
    time_column: str | None
    time_unit: str | None
    date_order: str | None
    pool_tokens: int | None
    context_tokens: int | None
    prefill_rate: float | None
    step_ms: float | None
    config: Path | None
    ttft_s: float | None
    ttft_per_prompt_token_s: float | None
    tpot_s: float | None
    stall_s: float | None
    long_prompt_tokens: int
    min_goodput: float | None
    as_json: bool
    report: Path | None
    plot: Path | None

    def source(self) -> Source:
        if self.workload in BUILT_IN:
            return self.workload
        path = Path(self.workload)
        if not path.exists():
            raise LoadError(
                f"{self.workload!r} is neither a file nor a built-in workload ({', '.join(BUILT_IN)})"
            )
        if path.suffix.lower() in (".yaml", ".yml"):
            return cast(Synthetic, convert(read_file(path), inspect.type_info(Synthetic)))
        if not path.is_file():
            raise LoadError(f"{path}: not a regular file, and a trace is read more than once")
        return path

    def settings(self) -> Settings:
        """Service levels come from the flags, over the config's if it has any, or else over the defaults."""
        settings = load_config(self.config, environ={}).admission if self.config else Settings()
        flags = {name: value for name in Slo.__struct_fields__ if (value := getattr(self, name)) is not None}
        slo = DEFAULT_SLO if settings.slo == Slo() else settings.slo
        return structs.replace(settings, slo=structs.replace(slo, **flags))

    def experiment(
        self, source: Source, capacity: Capacity, measured_on: str, ramp_step_s: float
    ) -> Experiment:
        day_first = self.date_order == "dmy" if self.date_order else None
        shape = Shape(
            seed=self.seed,
            rate=self.rate,
            rate_scale=self.scale,
            start_s=self.start_s,
            duration_s=self.duration_s or (ramp_step_s if self.ramp else None),
            max_requests=self.max_requests,
            layout=Layout(self.input_column, self.output_column, self.time_column, self.time_unit, day_first),
        )
        return Experiment(
            Path(self.workload).name,
            measured_on,
            Load(source, capacity, shape),
            self.settings().slo,
            long_prompt_tokens=self.long_prompt_tokens,
            ramp=Ramp(self.ramp) if self.ramp else None,
            ramp_goodput=DEFAULT_RAMP_GOODPUT if self.min_goodput is None else self.min_goodput,
        )

    def conduct(self, experiment: Experiment, contenders: Sequence[Contender], judged: str) -> None:
        """Plays and reports. `--min-goodput` applies to the contender with the `judged` label."""
        experiment.survey()
        experiment.conduct(contenders, partial(show_progress, Console(stderr=True)))
        show_results(Console(stderr=self.as_json), experiment)
        if self.as_json:
            click.echo(json.dumps(summarize(experiment), indent=2))
        try:
            self._write_files(experiment)
        except OSError as error:
            raise LoadError(f"cannot write the report: {error}") from error
        goodputs = (trial.run.all.goodput for trial in experiment.trials_of(judged))
        if self.min_goodput is not None and (goodput := max(goodputs, default=0.0)) < self.min_goodput:
            raise click.ClickException(f"{judged}: goodput {goodput:.1%} is below {self.min_goodput:.1%}")

    def _write_files(self, experiment: Experiment) -> None:
        if self.report:
            from kvgate_loadtest.reports.page import render_page

            self.report.write_text(render_page(experiment), encoding="utf-8")
            click.echo(f"Wrote {self.report}", err=True)
        if self.plot:
            from kvgate_loadtest.reports.plot import save_main_plot

            save_main_plot(experiment, self.plot)
            click.echo(f"Wrote {self.plot}", err=True)

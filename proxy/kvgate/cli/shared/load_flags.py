"""The flags and the reports that `loadtest` and `simulate` share."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import click
from msgspec import inspect, structs
from rich.console import Console

from kvgate.cli.shared import values
from kvgate.config.convert import convert
from kvgate.config.load import load_config
from kvgate.config.schema import Config
from kvgate.config.tree import read_file
from kvgate_loadtest.errors import LoadError
from kvgate_loadtest.experiment import DEFAULT_RAMP_GOAL, DEFAULT_SLO, Contender, Experiment
from kvgate_loadtest.goals import ALL, CLASSES, TENANT, Goal, misses
from kvgate_loadtest.levels import Levels
from kvgate_loadtest.ramp import Ramp
from kvgate_loadtest.reports.summary import summarize
from kvgate_loadtest.reports.terminal import show_lines, show_progress, show_results
from kvgate_loadtest.traces.added_tokens import TurnTokens
from kvgate_loadtest.traces.cells import SECONDS_PER
from kvgate_loadtest.traces.columns import Layout
from kvgate_loadtest.workloads.builtin import DESCRIPTIONS
from kvgate_loadtest.workloads.capacity import Capacity
from kvgate_loadtest.workloads.load import Load, Shape, Source, has_agents
from kvgate_loadtest.workloads.sessions import MOST_AGENTS
from kvgate_loadtest.workloads.synthetic import Synthetic
from kvgate_policies.endpoint.levels import slo_for
from kvgate_policies.request import Priority, Tenant
from kvgate_policies.settings import Classes, OwnLevels, Settings, Slo, SloOverrides
from kvgate_policies.tuning import SDK_TIMEOUT_S

EPILOG = "\b\nWORKLOAD is a trace, a file of prompts, a .yaml workload file, or one of:\n" + "\n".join(
    f"  {name:10} {description}" for name, description in DESCRIPTIONS.items()
)
_SHARE = values.Number("share", "from 0 to 1, such as 0.9", lambda share: 0 <= share <= 1)


class _GoalType(click.ParamType):  # type: ignore[type-arg]
    name = "[group=]share"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Goal:
        group, _, share = str(value).rpartition("=")
        if group and group not in (ALL, *CLASSES) and not group.startswith(TENANT):
            self.fail(f"the group is {TENANT}NAME or one of {', '.join(CLASSES)}, not {group!r}", param, ctx)
        return Goal(_SHARE.convert(share, param, ctx), group or ALL)


load_options = values.together(
    click.argument("workload"),
    click.option("--seed", default=0, metavar="N", help="The same seed gives the same requests."),
    click.option("--duration", "duration_s", type=values.SECONDS, help="Of arrivals, in each run."),
    click.option("--start", "start_s", type=values.SECONDS_OR_ZERO, default=0.0, help="Skip this much."),
    click.option("--max-requests", type=values.COUNT, help="Stop after this many requests."),
    click.option("--rate", type=values.POSITIVE, help="Requests a second, in place of the workload's times."),
    click.option("--scale", type=values.POSITIVE, default=1.0, help="Play this many times faster."),
    click.option(
        "--concurrency",
        type=values.whole_number(MOST_AGENTS),
        help="Keep this many requests in flight, in place of the workload's times.",
    ),
    click.option(
        "--agents",
        type=click.IntRange(1, MOST_AGENTS),
        metavar="N",
        help="How many agents, in a workload that has them.",
    ),
    click.option(
        "--timeout",
        "timeout_s",
        type=values.SECONDS,
        default=SDK_TIMEOUT_S,
        show_default=True,
        help="For an agent's first token, and for any other live request.",
    ),
    click.option(
        "--ramp",
        type=click.Choice([ramp.value for ramp in Ramp]),
        is_flag=False,
        flag_value=Ramp.RATE.value,
        help="Find how far this can rise before goodput falls; by default the rate.",
    ),
    click.option("--input-column", metavar="NAME", help="A trace's column of prompt tokens."),
    click.option("--output-column", metavar="NAME", help="A trace's column of answer tokens."),
    click.option("--time-column", metavar="NAME", help="A trace's column of arrival times."),
    click.option("--time-unit", type=click.Choice(list(SECONDS_PER)), help="Of a trace's numeric times."),
    click.option("--date-order", type=click.Choice(["dmy", "mdy"]), help="How to read 01/02/2024."),
    click.option(
        "--turn-tokens",
        type=click.Choice([each.value for each in TurnTokens]),
        help="What a session's later rows count: the whole prompt, or the tokens added to it.",
    ),
    click.option(
        "--max-pause", "max_pause_s", type=values.SECONDS_OR_ZERO, help="Cut a trace's stated pauses to this."
    ),
    click.option("--pool-tokens", type=values.tokens(least=256), help="The engine's KV pool."),
    click.option(
        "--max-model-len", "context_tokens", type=values.tokens(least=128), help="Its context limit."
    ),
    click.option("--prefill-rate", type=values.POSITIVE, help="Its prompt tokens a second."),
    click.option("--step-ms", type=values.POSITIVE, help="Its time between tokens when idle."),
    click.option("--config", type=Path, metavar="FILE", help="A gate's config, for its levels and policy."),
    click.option(
        "--ttft-s",
        type=values.SECONDS,
        help=f"The longest good wait for a first token.  [default: {DEFAULT_SLO.ttft_s:g}]",
    ),
    click.option(
        "--ttft-per-prompt-token-s",
        type=values.SECONDS_OR_ZERO,
        help=f"Added to that for each prompt token.  [default: {DEFAULT_SLO.ttft_per_prompt_token_s:g}]",
    ),
    click.option(
        "--tpot-s",
        type=values.SECONDS,
        help=f"The longest good mean time between tokens.  [default: {DEFAULT_SLO.tpot_s:g}]",
    ),
    click.option(
        "--stall-s",
        type=values.SECONDS,
        help=f"The longest good gap in a stream.  [default: {DEFAULT_SLO.stall_s:g}]",
    ),
    click.option(
        "--min-goodput",
        type=_GoalType(),
        multiple=True,
        help=f"Exit 1 below this, as in 0.9, interactive=0.99 or {TENANT}acme=0.95. It can be repeated. "
        f"Also the goal of --ramp, which is {DEFAULT_RAMP_GOAL.share} without it.",
    ),
    click.option("--json", "as_json", is_flag=True, help="Print JSON on standard output."),
    click.option(
        "--report", type=values.OutputFile(".html", ".htm"), help="Write a self-contained HTML page."
    ),
    click.option("--plot", type=values.OutputFile(".png", ".svg"), help="Write the main plot as PNG or SVG."),
)


@dataclass(frozen=True)
class Options:
    workload: str
    seed: int
    duration_s: float | None
    start_s: float
    max_requests: int | None
    rate: float | None
    scale: float
    concurrency: int | None
    agents: int | None
    timeout_s: float
    ramp: str | None
    input_column: str | None
    output_column: str | None
    time_column: str | None
    time_unit: str | None
    date_order: str | None
    turn_tokens: str | None
    max_pause_s: float | None
    pool_tokens: int | None
    context_tokens: int | None
    prefill_rate: float | None
    step_ms: float | None
    config: Path | None
    ttft_s: float | None
    ttft_per_prompt_token_s: float | None
    tpot_s: float | None
    stall_s: float | None
    min_goodput: tuple[Goal, ...]
    as_json: bool
    report: Path | None
    plot: Path | None

    def source(self) -> Source:
        if has_agents(self._source):
            self._check_for_agents()
        elif self.agents or self.ramp == Ramp.AGENTS:
            flag = "--agents" if self.agents else "--ramp agents"
            raise LoadError(f"{flag} needs a workload with agents, and {self.workload} has none")
        elif (self.concurrency or self.ramp == Ramp.CONCURRENCY) and self._sets_times:
            raise LoadError(
                "a closed loop sets its own pace: use --duration, --max-requests or --ramp concurrency, "
                "not --rate, --scale, --start or a --ramp of the rate"
            )
        return self._source

    @property
    def _sets_times(self) -> bool:
        return bool(self.rate or self.scale != 1 or self.start_s or self.ramp == Ramp.RATE)

    def _check_for_agents(self) -> None:
        if self._sets_times or self.max_requests or self.ramp not in (None, Ramp.AGENTS):
            raise LoadError(
                "agents set their own pace: use --agents, --duration or --ramp agents, "
                "not --rate, --scale, --start, --max-requests or another --ramp"
            )
        if self.agents and self.concurrency:
            raise LoadError("--concurrency means --agents in a workload that has them; give only one")
        if self.ramp and self.settings().slo == Slo() and not self._has_own_levels:
            raise LoadError("--ramp agents needs a service level to judge its steps by, such as --ttft-s 10")

    @cached_property
    def _source(self) -> Source:
        if self.workload in DESCRIPTIONS:
            return self.workload
        path = Path(self.workload)
        if not path.exists():
            raise LoadError(
                f"{self.workload!r} is neither a file nor a built-in workload ({', '.join(DESCRIPTIONS)})"
            )
        if path.suffix.lower() in (".yaml", ".yml"):
            return cast(Synthetic, convert(read_file(path), inspect.type_info(Synthetic)))
        if not (path.is_file() or path.is_dir()):
            raise LoadError(f"{path}: not a regular file, and a trace is read more than once")
        return path

    @cached_property
    def _gate_config(self) -> Config:
        return load_config(self.config, environ={}) if self.config else Config()

    @property
    def _has_own_levels(self) -> bool:
        return self._gate_config.has_levels or any(tenant.slo for tenant in self.tenants())

    def tenants(self) -> list[Tenant]:
        return [each.tenant(name) for name, each in self._gate_config.tenants.items()]

    def settings(self, model: str | None = None) -> Settings:
        """Service levels come from the flags, over the config's if it has any, or else over the defaults.

        Beside agents, only `interactive` requests have defaults: an agent that waits minutes for room is
        better off than one that is refused. The levels of `model`, or of the only one named, go to the top.
        """
        settings = self._gate_config.admission
        flags = {name: value for name in Slo.__struct_fields__ if (value := getattr(self, name)) is not None}
        if not self._has_own_levels:
            if not has_agents(self._source):
                settings = structs.replace(settings, slo=DEFAULT_SLO)
            elif not flags:
                chat_levels = OwnLevels(SloOverrides(*structs.astuple(DEFAULT_SLO)))
                settings = structs.replace(settings, classes=Classes(interactive=chat_levels))
        if model is None and len(settings.models) == 1:
            [model] = settings.models
        slo = slo_for(structs.replace(settings, classes=Classes()), model or "", Priority.STANDARD, Tenant())
        return structs.replace(settings, slo=structs.replace(slo, **flags), models={})

    def experiment(
        self, source: Source, capacity: Capacity, measured_on: str, ramp_step_s: float, model: str | None
    ) -> Experiment:
        settings = self.settings(model)
        day_first = self.date_order == "dmy" if self.date_order else None
        turn_tokens = TurnTokens(self.turn_tokens) if self.turn_tokens else None
        columns = self.input_column, self.output_column, self.time_column
        shape = Shape(
            seed=self.seed,
            rate=self.rate,
            rate_scale=self.scale,
            start_s=self.start_s,
            duration_s=self.duration_s or (ramp_step_s if self.ramp and not has_agents(source) else None),
            max_requests=self.max_requests,
            layout=Layout(*columns, self.time_unit, day_first, turn_tokens, self.max_pause_s),
            timeout_s=self.timeout_s,
        )
        if has_agents(source):  # who are a closed loop already
            shape = replace(shape, agents=self.agents or self.concurrency)
        else:
            shape = replace(
                shape, concurrency=self.concurrency or (1 if self.ramp == Ramp.CONCURRENCY else None)
            )
        experiment = Experiment(
            Path(self.workload).name,
            measured_on,
            Load(source, capacity, shape),
            settings.slo,
            levels=Levels(settings, self.tenants()),
            ramp=Ramp(self.ramp) if self.ramp else None,
            goals=list({goal.group: goal for goal in self.min_goodput}.values()),
        )
        if (contents := experiment.load.contents) and contents.has_prompts and contents.has_lengths:
            experiment.warnings.append(
                "The file has lengths as well as prompts, so it is played as a trace, in made-up words. "
                "To send its prompts, remove its column of input tokens."
            )
        if experiment.load.has_own_prompts and self.ramp == Ramp.CONTEXT:
            raise LoadError("prompts are sent as written, so --ramp context does not apply")
        return experiment

    def conduct(self, experiment: Experiment, contenders: Sequence[Contender], judged: str) -> None:
        """Plays and reports. `--min-goodput` applies to the contender with the `judged` label."""
        survey = experiment.survey()
        for goal in experiment.goals:
            goal.check(survey)
        console = Console(stderr=True)
        show_lines(console, experiment.warnings, "yellow")  # while there is time to stop and put it right
        experiment.conduct(contenders, partial(show_progress, console))
        show_results(Console(stderr=self.as_json), experiment)
        if self.as_json:
            click.echo(json.dumps(summarize(experiment), indent=2))
        try:
            self._write_files(experiment)
        except OSError as error:
            raise LoadError(f"cannot write the report: {error}") from error
        missed = [misses(experiment.goals, trial.run) for trial in experiment.trials_of(judged)]
        if experiment.goals and all(missed):  # a ramp needs only one step that passed
            raise click.ClickException(f"{judged}: {'; '.join(missed[0]) if missed else 'it was not run'}")

    def _write_files(self, experiment: Experiment) -> None:
        if self.report:
            from kvgate_loadtest.reports.page import render_page

            self.report.write_text(render_page(experiment), encoding="utf-8")
            click.echo(f"Wrote {self.report}", err=True)
        if self.plot:
            from kvgate_loadtest.reports.plot import save_main_plot

            save_main_plot(experiment, self.plot)
            click.echo(f"Wrote {self.plot}", err=True)

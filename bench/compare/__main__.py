"""Plays every combination of the flags' values in virtual time, and prints the mean and range over the seeds.

    python -m bench.compare --workloads burst agents --fronts bare gate --tiers 0 3

`priority` is the engine with priority scheduling. `limits` is the engine with its own queue limits, and `cap`
a limit on requests in flight: each is the best of a grid, chosen with hindsight. `gate` is one gate over all
the engines, and `sidecars` one for each. A front NAME=VALUE is the gate with that number of
`kvgate_policies.tuning` changed. Turns are for each engine, and work is the tokens prefilled or generated.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean
from unittest import mock

from matplotlib.figure import Figure

from bench.compare.cases import FRONTS, QUICK_CHAT_S, Case, Figures, play
from bench.compare.on_vllm import play_on_vllm
from kvgate_loadtest.engine.card import PRESETS
from kvgate_loadtest.workloads.builtin import BUILT_IN, WITH_AGENTS
from kvgate_policies import tuning

_AXES = ("workload", "preset", "tier", "agents", "front")
_CURVES = {  # by whether there is a tier, and the front
    (True, "gate"): ("Tier and gate", "#2563eb", "-"),
    (False, "gate"): ("Gate", "#0d9488", "-"),
    (True, "bare"): ("Tier", "#d97706", "--"),
    (False, "bare"): ("Bare", "#dc2626", "--"),
}


def measure(case: Case, seeds: list[int], *, on_vllm: bool) -> list[Figures]:
    """For each seed."""
    if on_vllm:
        return [play_on_vllm(case, seed) for seed in seeds]
    name, _, value = case.front.partition("=")
    with mock.patch.dict(vars(tuning), {name: type(vars(tuning)[name])(float(value))} if value else {}):
        grid = [[play(case, seed, each) for seed in seeds] for each in range(len(case.contenders()))]
    return max(grid, key=lambda runs: sum(next(iter(figures.values())) for figures in runs))


def summary(runs: list[Figures], name: str) -> str:
    values = [figures[name] for figures in runs]
    mean, least, most = (f"{round(each(values), 3):.4g}" for each in (fmean, min, max))
    return f"{name} {mean}" if least == most else f"{name} {mean} ({least} to {most})"


def draw(results: dict[Case, list[Figures]], path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    turns, chats = figure.subplots(1, 2, width_ratios=(3, 2))
    for axes, name, scale, title in (
        (turns, "turns a minute", 1, "Turns a minute"),
        (chats, "good chats", 100, f"Chats that start within {QUICK_CHAT_S} s, %"),
    ):
        for curve, (label, color, line) in _CURVES.items():
            own = [case for case in results if (bool(case.tier), case.front) == curve]
            heights = [scale * fmean(figures[name] for figures in results[case]) for case in own]
            axes.plot([case.agents or 0 for case in own], heights, f".{line}", color=color, label=label)
        axes.set(xlabel="Coding agents", ylabel=title, xlim=0, ylim=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="#e5e7eb")
    figure.legend(handles=turns.lines, loc="outside lower center", ncols=len(_CURVES), frameon=False)
    figure.suptitle("One simulated server", color="#64748b")
    figure.savefig(path, dpi=110)


def front(text: str) -> str:
    name, _, value = text.partition("=")
    if text not in FRONTS and not (name.isupper() and hasattr(tuning, name) and float(value) >= 0):
        raise argparse.ArgumentTypeError(f"give one of {', '.join(FRONTS)}, or NAME=VALUE")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    several = partial(parser.add_argument, nargs="+")
    several("--workloads", choices=[*BUILT_IN, *WITH_AGENTS], default=[*BUILT_IN, "agents"])
    several("--presets", choices=PRESETS, default=["default"])
    several("--tiers", type=int, default=[0], help="Host memory, in KV pools.")
    several("--agents", type=int, default=[None])
    several("--fronts", type=front, default=["bare", "gate"])
    several("--seeds", type=int, default=[0])
    parser.add_argument("--engines", type=int, default=1)
    parser.add_argument("--duration", type=float, help="In the card's seconds.")
    parser.add_argument("--unstreamed", type=float, default=0.0, metavar="SHARE")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--plot", type=Path, metavar="PNG", help="Draw turns and chats against --agents.")
    either("--vllm", type=float, metavar="SPEED", help="Play at real vLLM. Two cores can keep up with 5.")
    options = parser.parse_args()
    if (options.vllm or options.plot) and not set(options.workloads) <= set(WITH_AGENTS):
        parser.error("--vllm and --plot are for the workloads with agents")
    if options.vllm and (options.engines > 1 or not set(options.fronts) <= {"bare", "priority", "gate"}):
        parser.error("--vllm has one engine, and the fronts bare, priority and gate")

    grid = product(options.workloads, options.presets, options.tiers, options.agents, options.fronts)
    cases = [
        Case(*each, options.engines, options.duration, options.unstreamed, options.vllm or 1) for each in grid
    ]
    results = {}
    with ProcessPoolExecutor(1 if options.vllm else None) as workers:
        measured = workers.map(partial(measure, seeds=options.seeds, on_vllm=bool(options.vllm)), cases)
        for case, runs in zip(cases, measured, strict=True):
            results[case] = runs
            title = ", ".join(f"{axis} {value}" for axis in _AXES if (value := getattr(case, axis)))
            print(f"{title}:", ", ".join(summary(runs, name) for name in runs[0]), flush=True)
    if options.plot:
        draw(results, options.plot)


if __name__ == "__main__":
    main()

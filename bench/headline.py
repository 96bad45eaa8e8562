"""Reproduces the README's figures and plot: turns a minute against agents, bare and through the gate.

    python -m bench.headline [--simulated] [--vllm]

The curves are the simulated engine's, in virtual time. The marks are real vLLM's, with a modelled forward
pass for the same card, and need an idle machine. Either flag runs that part alone and keeps the other's
last figures.
"""

import argparse
import json
import subprocess
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from matplotlib.figure import Figure
from msgspec.structs import replace

from bench.on_vllm import KVGATE, hastened, running_gate, running_vllm
from kvgate_loadtest.engine.card import PRESETS
from kvgate_loadtest.run import Run
from kvgate_loadtest.simulation.direct import Direct
from kvgate_loadtest.simulation.driver import simulate
from kvgate_loadtest.simulation.gate import Gate
from kvgate_loadtest.what_if import capacity_of
from kvgate_loadtest.workloads import builtin
from kvgate_loadtest.workloads.load import Load, Shape
from kvgate_policies.settings import Settings, Slo

RESULTS = Path("build/headline")
CARD = PRESETS["agents"]
BARE, GATED = "Bare", "With kvgate"
SIMULATED_AGENTS = (8, 16, 20, 24, 28, 32, 40, 48)
VLLM_AGENTS, VLLM_DURATION_S = 32, 1200
SPEED = 5
"""Any faster, and vLLM's own tokenizing fills two cores."""


class Point(NamedTuple):
    label: str
    agents: int
    turns_per_min: float
    longest_wait_s: float
    timeouts: int
    refused_first: int
    refused_later: int


def simulated(label: str, agents: int) -> Point:
    load = Load("agents", capacity_of(CARD), Shape(agents=agents))
    run = Run(label, Slo(), load.warm_up_s)
    simulate(load.arrivals(), run, [CARD], Direct if label == BARE else partial(Gate, settings=Settings()))
    return Point(label, agents, *(getattr(run.sessions, name) for name in Point._fields[2:]))


def on_vllm() -> list[Point]:
    """In the card's time, which runs `SPEED` times faster than the clock."""
    with running_vllm(CARD, SPEED, RESULTS) as url, running_gate(url, RESULTS) as gate_url:
        command = [
            *(*KVGATE, "loadtest", str(hastened_workload()), "--answer-length", "stop-after"),
            *("--agents", str(VLLM_AGENTS), "--duration", str(VLLM_DURATION_S / SPEED)),
            *("--url", url, "--label", BARE, "--compare", gate_url, "--label", GATED),
            *("--backend", url, "--json", "--report", str(RESULTS / "vllm.html")),
        ]
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    (RESULTS / "loadtest.json").write_bytes(output)
    return [in_card_time(run["label"], run["sessions"]) for run in json.loads(output)["runs"]]


def hastened_workload() -> Path:
    workload, path = builtin.agents(capacity_of(CARD)), RESULTS / "agents.yaml"
    (team,), (chats,) = workload.agents, workload.streams
    assert chats.rate is not None
    chats = replace(chats, rate=chats.rate * SPEED)
    path.write_bytes(msgspec.yaml.encode(replace(workload, agents=[hastened(team, SPEED)], streams=[chats])))
    return path


def in_card_time(label: str, sessions: dict[str, Any]) -> Point:
    point = Point(label, VLLM_AGENTS, *(sessions[name] for name in Point._fields[2:]))
    return point._replace(
        turns_per_min=point.turns_per_min / SPEED, longest_wait_s=point.longest_wait_s * SPEED
    )


def draw(curves: list[Point], marks: list[Point]) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for label, color in ((GATED, "#2563eb"), (BARE, "#dc2626")):
        for points, style, source in (
            (curves, {"marker": "."}, "simulated engine"),
            (marks, {"marker": "D", "ms": 8, "ls": "", "mfc": "white", "mew": 2}, "vLLM 0.35"),
        ):
            if own := [(point.agents, point.turns_per_min) for point in points if point.label == label]:
                axes.plot(*zip(*own, strict=True), color=color, label=f"{label}, {source}", **style)
    axes.set(xlabel="Coding agents", ylabel="Turns a minute", xlim=0, ylim=0)
    axes.set_title("One server, with a modelled forward pass", color="#64748b")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e5e7eb")
    axes.legend(frameon=False)
    figure.savefig(RESULTS / "agents.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--simulated", action="store_true")
    parser.add_argument("--vllm", action="store_true")
    options = parser.parse_args()
    RESULTS.mkdir(parents=True, exist_ok=True)
    files = {part: RESULTS / f"{part}.json" for part in ("simulated", "vllm")}
    if options.simulated or not options.vllm:
        with ProcessPoolExecutor() as workers:
            cases = zip(*product((BARE, GATED), SIMULATED_AGENTS), strict=True)
            files["simulated"].write_text(json.dumps(list(workers.map(simulated, *cases))))
    if options.vllm or not options.simulated:
        files["vllm"].write_text(json.dumps(on_vllm()))

    parts = {
        part: [Point(*row) for row in json.loads(path.read_text())] if path.exists() else []
        for part, path in files.items()
    }
    draw(parts["simulated"], parts["vllm"])
    print("| engine |", " | ".join(Point._fields), "|\n" + "|---" * (len(Point._fields) + 1) + "|")
    for part, points in parts.items():
        for label, *figures in points:
            print(f"| {part} | {label} |", " | ".join(f"{round(each, 1):g}" for each in figures), "|")


if __name__ == "__main__":
    main()

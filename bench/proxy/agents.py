"""An agent's next turn, which repeats its whole history: the gate beside vllm-router."""

import json
from statistics import median

from bench.proxy.figures import Target, print_table
from bench.proxy.servers import BenchError, Rig, Server
from bench.proxy.traffic import ask, calls_to, conversation, settle_counting, text

HISTORY_BYTES, _STEP_BYTES = 400_000, 3000
_TURNS = 10
_ANSWER_TOKENS = 3  # A quicker reply would cancel a count that the gate makes in the background.


class Agent:
    def __init__(self, history_bytes: int) -> None:
        self._messages: list[object] = [
            {"role": "system", "content": text(500)},
            {"role": "user", "content": text(200)},
        ]
        for _ in range(history_bytes // _STEP_BYTES):
            self._take_step()

    def next_turn(self) -> bytes:
        self._take_step()
        return conversation(self._messages, _ANSWER_TOKENS)

    def _take_step(self) -> None:
        """A few words, a tool call and its result: `_STEP_BYTES` in all, as JSON."""
        id = f"call_{len(self._messages)}"
        function = {"name": "read", "arguments": json.dumps({"path": f"docs/{id}.rst"})}
        call = {"id": id, "type": "function", "function": function}
        self._messages += [
            {"role": "assistant", "content": text(200), "tool_calls": [call]},
            {"role": "tool", "tool_call_id": id, "content": text(_STEP_BYTES - 530)},
        ]


async def measure(rig: Rig, rounds: int) -> list[Target]:
    async with rig.backend(0.025) as backend, rig.router(backend) as router, rig.gate(backend) as gate:
        await settle_counting(gate, backend, lambda: Agent(0).next_turn())
        counted_by_backend = await calls_to(backend, "/tokenize")
        short, long = [await _turn_s(router, gate, times * HISTORY_BYTES, rounds) for times in (1, 10)]
        if await calls_to(backend, "/tokenize") > counted_by_backend:
            raise BenchError("the gate left a count to the backend")
    print_table(
        ["An agent's next turn", router.name, gate.name],
        [
            [name, *(f"{each * 1e3:.2f} ms" for each in row)]
            for name, row in (("400 KB", short), ("4 MB", long))
        ],
    )
    return [
        Target("CPU for an agent's turn of 400 KB, against vllm-router", short[1] / short[0], 2, "x"),
        Target("The gate's CPU at ten times the size, against its own", long[1] / short[1], 10, "x"),
    ]


async def _turn_s(router: Server, gate: Server, history_bytes: int, rounds: int) -> list[float]:
    costs_s: dict[str, list[float]] = {router.name: [], gate.name: []}
    for _ in range(rounds):
        agent = Agent(history_bytes)
        first, *turns = (agent.next_turn() for _ in range(_TURNS + 1))
        for proxy in (router, gate):
            await ask(proxy, first)
            before_s = proxy.cpu_s()
            for turn in turns:
                await ask(proxy, turn)
            costs_s[proxy.name].append((proxy.cpu_s() - before_s) / _TURNS)
    return [median(each) for each in costs_s.values()]

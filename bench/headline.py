"""Reproduces the README's figures and plot: one load at real vLLM, bare and then through the gate.

    python -m bench.headline [WORKLOAD] [flags of kvgate loadtest]

vLLM runs with a modelled forward pass at four times its card's speed, so the service levels are a
quarter of the load tester's defaults. Nothing else should run on the machine.
"""

import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tests.support.vllm import Vllm, free_port

RESULTS = Path("build/headline")
KVGATE = [sys.executable, "-m", "kvgate"]
CONFIG = "slo: {ttft_s: 1.25, ttft_per_prompt_token_s: 0.000375, tpot_s: 0.0625, stall_s: 0.75}\n"
# The card's own figures in place of measured ones, so that every machine plays the same requests.
CARD = ["--pool-tokens", "50000", "--prefill-rate", "10000", "--step-ms", "10.5"]
GATE_START_S = 60


@contextmanager
def running_gate(backend_url: str, config: Path) -> Iterator[str]:
    port = free_port()
    flags = ["--backend", backend_url, "--config", str(config), "--port", str(port), "--admin-port", "0"]
    with (RESULTS / "gate.log").open("wb") as log:
        process = subprocess.Popen([*KVGATE, "serve", *flags], stdout=log, stderr=log)
    try:
        wait_until_ready(process, f"http://127.0.0.1:{port}")
        yield f"http://127.0.0.1:{port}"
    finally:
        process.terminate()
        process.wait()


def wait_until_ready(process: subprocess.Popen[bytes], url: str) -> None:
    give_up_s = time.monotonic() + GATE_START_S
    while process.poll() is None and time.monotonic() < give_up_s:
        with suppress(OSError), urllib.request.urlopen(f"{url}/ready", timeout=5):
            return
        time.sleep(0.1)
    sys.exit(f"The gate did not become ready; see {RESULTS / 'gate.log'}")


def main(words: list[str]) -> int:
    if not words or words[0].startswith("-"):
        words = ["burst", *words]
    RESULTS.mkdir(parents=True, exist_ok=True)
    config, stem = RESULTS / "gate.yaml", RESULTS / Path(words[0]).stem
    config.write_text(CONFIG)
    with ExitStack() as stack:
        print("Starting vLLM, which takes about a minute", file=sys.stderr)
        vllm = Vllm(RESULTS / "vllm.log")
        stack.callback(vllm.kill)
        vllm.launch()
        vllm.wait_until_ready()
        gate_url = stack.enter_context(running_gate(vllm.url, config))
        command = [
            *(*KVGATE, "loadtest", *CARD, "--config", str(config), "--answer-length", "stop-after"),
            *("--url", vllm.url, "--label", "bare vLLM", "--compare", gate_url, "--label", "with kvgate"),
            *("--json", "--report", f"{stem}.html", "--plot", f"{stem}.png", *words),
        ]
        return subprocess.call(command, stdout=stack.enter_context(open(f"{stem}.json", "wb")))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

from kvgate.backends.flights import Flights
from kvgate.backends.quarantine import Quarantine
from kvgate_policies.cost import Cost, Prompt
from kvgate_policies.endpoint.info import EndpointMetrics
from kvgate_policies.request import Request


def test_the_engines_counter_shows_the_end_of_an_unstreamed_prefill():
    flights = Flights("a", Quarantine())

    def is_suspect_after(now_s, prompt_tokens, waiting=0):
        flights.observe([EndpointMetrics(0.5, 1, waiting, prompt_tokens=prompt_tokens)], now_s)
        return bool(flights.in_prefill())

    assert not is_suspect_after(0, 500)
    flights.add(Request("m", "completions", Cost([Prompt(4000)], prompt_logprobs=0), 0), "body", 0)
    assert is_suspect_after(1, 4500)
    assert is_suspect_after(3, 4499)
    assert is_suspect_after(4, 4500, waiting=1)
    assert not is_suspect_after(5, 4500)


def test_a_step_shows_that_the_oldest_requests_have_started():
    flights = Flights("a", Quarantine())
    for name, n in ("pair", 2), ("next", 1), ("last", 1):
        flights.add(Request("m", "completions", Cost([Prompt(9000)], n=n), 0), name, 0)
    flights.note_step(running_sequences=3)
    assert [attempt.fingerprint for attempt in flights.in_prefill() if attempt.started] == ["pair", "next"]

from unittest.mock import Mock

import pytest

from kvgate_policies.cost import Cost
from kvgate_policies.decisions import Reason
from kvgate_policies.queue.limits import Limiter, Used
from kvgate_policies.request import Limits
from tests.scheduler.rig import prompt


def limiter(**limits):
    limiter = Limiter()
    limiter.configure(Limits(**limits))
    return limiter


def attempt(limiter, now_s, tokens=100, max_tokens=100, text=None):
    """Its ticket if it was let in, and otherwise the refusal."""
    charge = limiter.estimate(Cost([prompt(tokens, text)], max_tokens))
    ticket = Mock(estimated_tokens=charge.tokens)
    return limiter.enter_request(ticket, now_s) or limiter.enter_tokens(ticket, charge, now_s) or ticket


def test_a_place_comes_free_when_a_request_leaves():
    team = limiter(max_concurrent=2)
    first, _ = attempt(team, 0), attempt(team, 0)
    assert attempt(team, 0).reason is Reason.CONCURRENCY_LIMIT
    team.leave(first, Used(100, 0, 100), 30)
    attempt(team, 30)
    assert attempt(team, 30).retry_after_s == 15


@pytest.mark.parametrize(
    ("limits", "reason", "wait_s"),
    [
        ({"requests_per_minute": 3}, Reason.REQUEST_RATE_LIMIT, 20),
        ({"tokens_per_minute": 600}, Reason.TOKEN_RATE_LIMIT, 20),
        ({"requests_per_minute": 3, "tokens_per_minute": 750}, Reason.REQUEST_RATE_LIMIT, 20),
    ],
)
def test_a_retry_passes_at_the_time_given_and_no_sooner(limits, reason, wait_s):
    team = limiter(**limits)
    for _ in range(3):
        attempt(team, 1000)
    refusal = attempt(team, 1000)
    assert (refusal.reason, refusal.retry_after_s) == (reason, pytest.approx(wait_s))
    assert attempt(team, 1000 + wait_s - 0.1).reason is reason
    assert attempt(team, 1000 + wait_s + 0.001).estimated_tokens == 200


@pytest.mark.parametrize(
    ("used", "remaining"),
    [
        (Used(), 10_000),
        (None, 8600),
        (Used(1000, 0, 20), 8980),
        (Used(1000, 0, 14_000), -5000),
        (Used(1000, 640, 20, hit_is_told=True), 9620),
        (Used(1000, 640, 20, hit_is_told=False), 8980),
    ],
)
def test_tokens_are_estimated_and_then_settled(used, remaining):
    team = limiter(tokens_per_minute=10_000)
    entry = attempt(team, 0, 1000, None)
    assert 10_000 - team.tokens.used(0) == 8600
    team.leave(entry, used, 0)
    team.leave(entry, used, 0)
    assert 10_000 - team.tokens.used(0) == remaining


def test_a_late_refund_does_not_erase_what_others_have_used():
    team = limiter(tokens_per_minute=1000)
    waiting = attempt(team, 0, 800)
    attempt(team, 60, 900)
    team.leave(waiting, Used(), 60)
    assert team.tokens.used(60) == 1000


def test_a_request_above_the_whole_allowance_runs_and_is_paid_for():
    team = limiter(tokens_per_minute=1000)
    team.leave(attempt(team, 0, 3000), Used(3000), 0)
    assert attempt(team, 0).retry_after_s == pytest.approx(126)


def test_a_history_that_the_tenant_has_sent_is_not_estimated_again():
    team = limiter(tokens_per_minute=100_000)
    team.leave(attempt(team, 0, 6400, text="history"), Used(6400, 0, 100), 0)
    assert attempt(team, 0, 6500, text="history").estimated_tokens == 200

import pytest

from kvgate_loadtest.call import Call, Result
from kvgate_loadtest.run import Run, Sample
from kvgate_policies.settings import Slo

SLO = Slo(ttft_s=1, ttft_per_prompt_token_s=0.001, tpot_s=0.1, stall_s=1)


def answered(times_s, prompt_tokens=1000, streamed=True):
    result = Result(Call(10, prompt_tokens, len(times_s), streamed=streamed))
    for at_s in times_s:
        result.saw_tokens(at_s)
    return result


@pytest.mark.parametrize(
    ("result", "good"),
    [
        (answered([12, 12.1]), True),
        (answered([12.1, 12.2]), False),
        (answered([12.1, 12.2], prompt_tokens=1200), True),
        (answered([11, 12.1]), False),
        (answered([11, 11.9, 12.8]), False),
        (answered([13.1, 13.1], streamed=False), True),
        (answered([13.3, 13.3], streamed=False), False),
        (answered([]), False),
    ],
)
def test_a_good_answer_meets_every_level_from_its_intended_send_time(result, good):
    assert result.is_good(SLO) is good


def test_refusing_the_long_prompts_does_not_win_the_score():
    run = Run("", SLO)
    for _ in range(9):
        run.add(answered([11], prompt_tokens=999))
    run.add(Result(Call(0, 90_999, 1), refusal="queue_full"))
    assert (run.all.goodput, run.all.token_goodput) == (0.9, 0.09)
    assert run.all.score == pytest.approx((0.9 * 0.09) ** 0.5)
    assert run.long.refusals == {"queue_full": 1}


def test_a_long_run_stays_small_and_keeps_its_peak():
    run = Run("", SLO)
    for n in range(20_000):
        run.observe(Sample(n, 1.0 if n == 12_345 else 0.5))
        run.add(Result(Call(n, 1, 1, tenant=str(n)), error=str(n)))
    assert run.kv_peak == 1
    assert run.samples[-1].at_s > 19_900
    assert max(map(len, (run.samples, run.results.items, run.tenants, run.all.errors))) <= 3000
    assert run.all.errors.total() == 20_000

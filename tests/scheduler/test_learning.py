from random import Random

import numpy as np
import pytest

from kvgate_policies.predictors.hybrid_cost import HybridCost
from kvgate_policies.predictors.latency import Interval, LatencyPredictor, Work
from kvgate_policies.predictors.output_length import OutputLengthPredictor, OutputLengths, survival
from kvgate_policies.request import Tenant
from tests.scheduler.rig import Rig


def teach(table, median, count, cut_at=float("inf")):
    rng = Random(0)
    for _ in range(count):
        length = median * rng.lognormvariate(0, 0.5)
        table.record(0, min(length, cut_at), ended=length < cut_at)


def chance_past(table, tokens):
    return survival([table.curve], np.array([[0.0]]), np.array([[float(tokens)]])).item()


def test_answer_lengths_are_learned_and_follow_a_shift():
    table = OutputLengths(None)
    teach(table, 100, 1000)
    assert chance_past(table, 100) == pytest.approx(0.5, abs=0.08)
    teach(table, 2000, 800)
    assert chance_past(table, 2000) == pytest.approx(0.5, abs=0.08)


def test_answers_that_are_cut_off_or_still_running_do_not_bias_it_short():
    table = OutputLengths(None)
    teach(table, 1000, 1000, cut_at=1030)
    assert chance_past(table, 1000) == pytest.approx(0.5, abs=0.08)


def test_a_new_tenant_is_judged_like_the_rest_until_it_has_a_history():
    lengths = OutputLengthPredictor()
    teach(lengths.table_for("m", "chat", 500, "default"), 100, 500)
    thinker = lengths.table_for("m", "chat", 500, "thinker")
    assert chance_past(thinker, 1000) < 0.05
    teach(thinker, 3000, 80)
    assert chance_past(thinker, 1000) > 0.7
    assert chance_past(lengths.table_for("m", "chat", 500, "default"), 1000) < 0.1


def test_pacing_counts_on_no_length_before_any_answer_has_been_seen():
    assert OutputLengths(None).curve.at_least(0.05) == 0


def time_engine(speed, scale, samples):
    lead_s, step_s, read_s, token_s, pair_s = (scale * s for s in (0.01, 0.015, 3e-8, 1e-4, 2e-9))
    rng = Random(0)
    for sample in range(samples):
        steps = rng.choice((0, rng.randint(10, 500)))
        work, context = (
            Work.between(0, rng.randint(100, 300 if steps else 20_000)),
            steps * rng.randrange(500_000),
        )
        elapsed_s = lead_s + steps * step_s + context * read_s + work.tokens * token_s + work.pairs * pair_s
        noise = 30 if sample % 50 == 49 else rng.uniform(0.95, 1.05)
        speed.learn(Interval(elapsed_s * noise, work, 1, steps, context))


@pytest.mark.parametrize("scales", [[0.05], [1], [20], [20, 1], [0.05, 1]])
def test_speed_is_learned_from_far_off_and_despite_outliers(scales):
    speed = LatencyPredictor()
    for scale in scales:
        time_engine(speed, scale, 240)
    assert speed.step_s(50_000) == pytest.approx(scale * 0.0165, rel=0.1)
    assert speed.step_s(400_000) == pytest.approx(scale * 0.027, rel=0.1)
    assert speed.prefill_s(Work.between(0, 16_000)) == pytest.approx(scale * 1.856, rel=0.1)


def test_steps_full_of_prefill_are_not_taken_for_slow_decoding():
    speed, rng = LatencyPredictor(), Random(0)
    before_s = speed.step_s(50_000)
    for _ in range(200):
        work = Work(rng.uniform(10_000, 14_000))  # where a stretch ends within a prompt is not known
        speed.learn(Interval(12_000 * 400e-6, work, 0, 2, 6 * 50_000))
    assert speed.step_s(50_000) == before_s
    assert speed.token_s == pytest.approx(400e-6, rel=0.1)


def test_short_prompts_alone_predict_nothing_of_long_ones():
    speed = LatencyPredictor()
    for _ in range(20):
        speed.learn(Interval(0.1, Work.between(0, 30), leads=1))
    assert (speed.can_predict(100), speed.can_predict(30_000)) == (True, False)


def test_tokens_within_a_time_is_the_inverse_of_prefill_time():
    speed = LatencyPredictor()
    assert speed.tokens_within(9000, speed.prefill_s(Work.between(9000, 12_000))) == pytest.approx(
        3000, abs=1
    )


@pytest.mark.parametrize(
    "blocks_at",
    [
        pytest.param(
            lambda tokens: (tokens + 5 * np.minimum(tokens, 1024)) / 16, id="five windows to one full"
        ),
        pytest.param(lambda tokens: (tokens + np.minimum(tokens, 128)) / 16, id="a narrow window"),
        pytest.param(lambda tokens: tokens / 16 + 90, id="recurrent state"),
        pytest.param(lambda tokens: np.minimum(tokens, 4096) / 16, id="windows only"),
    ],
)
def test_a_hybrid_caches_cost_is_fitted_to_the_gauge(blocks_at):
    footprint, rng = HybridCost(2048, int(blocks_at(32_768)), 32_768), np.random.default_rng(0)
    for _ in range(150):
        lengths = rng.lognormal(rng.uniform(5, 8), 0.7, size=8)
        footprint.learn(lengths.sum() / 16, lengths, np.ones(8), blocks_at(lengths).sum())
    lengths = np.array([300.0, 900, 2500, 6000])
    fitted = footprint.linear_share * lengths / 16 + footprint.extra_blocks(lengths)
    assert fitted == pytest.approx(blocks_at(lengths), rel=0.1)


def test_a_hybrid_cache_that_has_seen_only_short_sequences_keeps_the_stated_cost_of_a_full_one():
    def blocks_at(tokens):
        return tokens / 16 + 90

    footprint, lengths = HybridCost(2048, int(blocks_at(32_768)), 32_768), np.full(8, 200.0)
    for _ in range(50):
        footprint.learn(lengths.sum() / 16, lengths, np.ones(8), blocks_at(lengths).sum())
    fitted = footprint.linear_share * 2048 + footprint.extra_blocks(np.array([32_768.0]))
    assert fitted == pytest.approx(blocks_at(32_768), rel=0.05)


def test_before_any_traffic_both_a_short_answer_and_long_reasoning_are_allowed_for():
    cold = OutputLengths(None)
    assert 0.05 < chance_past(cold, 2000) < 0.3 < 0.7 < chance_past(cold, 100) < 0.95


def time_prefills(speed, token_s, samples, sizes=(1000, 8000, 3000)):
    for sample in range(samples):
        tokens = sizes[sample % len(sizes)]
        speed.learn(Interval(0.01 + tokens * token_s, Work.between(0, tokens), leads=1))
    return speed.prefill_s(Work.between(0, 3000)) / 3000


def test_a_drift_in_speed_is_followed():
    speed = LatencyPredictor()
    time_prefills(speed, 1e-4, 600)
    assert time_prefills(speed, 1.3e-4, 300) == pytest.approx(1.3e-4, rel=0.04)


def test_one_outlier_moves_nothing_but_a_lasting_change_is_followed_at_once():
    speed = LatencyPredictor()
    time_prefills(speed, 1e-4, 30)
    time_prefills(speed, 1e-6, 1, sizes=[3000])  # a cache hit that the gate did not expect
    assert time_prefills(speed, 1e-4, 2) == pytest.approx(1e-4, rel=0.1)
    assert time_prefills(speed, 5e-4, 15) == pytest.approx(5e-4, rel=0.15)


def test_prompts_of_one_length_leave_the_cost_of_others_plausible():
    speed, rng = LatencyPredictor(), Random(0)
    for _ in range(30):
        tokens = rng.randint(1990, 2010)
        speed.learn(Interval(tokens * 1e-4 * rng.uniform(0.8, 1.2), Work.between(0, tokens), leads=1))
    assert speed.prefill_s(Work.between(0, 16_000)) == pytest.approx(1.6, rel=0.35)


def test_a_little_prefill_that_hides_in_decode_steps_is_not_taken_for_free():
    speed = LatencyPredictor()
    time_prefills(speed, 1e-4, 30)
    for _ in range(100):
        speed.learn(Interval(100 * 0.02, Work.between(0, 1000), steps=100))
    assert time_prefills(speed, 1e-4, 0) == pytest.approx(1e-4, rel=0.1)


def test_an_engine_far_faster_than_the_first_guess_is_learned_from_mixed_intervals():
    speed, rng = LatencyPredictor(), Random(0)
    for _ in range(100):
        steps, tokens = rng.randint(20, 40), rng.randint(3000, 5000)
        speed.learn(Interval(steps * 0.001 + tokens * 5e-6, Work(tokens), steps=steps))
    assert 30 * speed.bare_step_s + 4000 * speed.token_s == pytest.approx(0.05, rel=0.2)


def test_one_tenants_slow_prefills_count_for_little_until_another_bears_them_out():
    rig = Rig()
    rig.teach_speed()

    def slow_prefill(tenant):
        timed = rig.send(2500, tenant=Tenant(tenant))
        rig.now_s += 1.0
        rig.scheduler.first_token(timed, rig.now_s)
        rig.finish(timed)

    for _ in range(50):
        slow_prefill("odd")
    assert rig.stats.prefill_tokens_per_s > 6000
    for tenant in ["default", "odd"] * 15:
        slow_prefill(tenant)
    assert rig.stats.prefill_tokens_per_s < 3500

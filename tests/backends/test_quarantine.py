import pytest

from kvgate.backends.quarantine import HOLD_S, Attempt, Cause, Quarantine
from kvgate_policies.cost import Cost, Prompt
from kvgate_policies.decisions import Reason

WENT_AWAY, CRASHED, STALLED = Cause


def attempt(name, tokens, model="m", **fields):
    return Attempt.of(model, name, Cost([Prompt(tokens)], **fields))


KILLER = attempt("killer", 4000, prompt_logprobs=0)
SMALL_EVAL = attempt("small", 1200, prompt_logprobs=0)
CHAT = attempt("chat", 300)
BOOK = attempt("book", 30_000)


def after_outage(*in_prefill, cause=CRASHED, served=()):
    quarantine = Quarantine()
    for each in served:
        quarantine.served("a", each)
    quarantine.died("a", in_prefill, cause, 100)
    quarantine.recovered("a", 400)
    return quarantine


def held(quarantine, *attempts, now_s=401):
    return [each for each in attempts if quarantine.refusal(each, now_s)]


def test_the_killer_is_held_from_the_recovery_and_bystanders_are_not():
    quarantine = after_outage(CHAT, BOOK, KILLER, SMALL_EVAL, served=[SMALL_EVAL])
    assert held(quarantine, CHAT, BOOK, KILLER, SMALL_EVAL) == [KILLER]
    refusal = quarantine.refusal(KILLER, 400 + HOLD_S - 1)
    assert (refusal.reason, refusal.retry_after_s) == (Reason.QUARANTINED, 1)
    assert quarantine.refusal(KILLER, 400 + HOLD_S) is None


def test_it_is_held_through_a_long_outage_but_not_for_ever():
    quarantine = Quarantine()
    quarantine.died("a", [KILLER], CRASHED, 0)
    assert held(quarantine, KILLER, now_s=3000)
    assert not held(quarantine, KILLER, now_s=5000)


def test_other_text_of_any_untried_size_is_held_for_that_model_only():
    twin, elsewhere = attempt("twin", 300, prompt_logprobs=5), attempt("x", 4000, "other", prompt_logprobs=0)
    assert held(after_outage(KILLER), twin, elsewhere, attempt("plain", 4000)) == [twin]


def test_a_request_fails_before_the_death_is_noticed():
    quarantine = Quarantine()
    quarantine.failed("a", KILLER, 100)
    assert held(quarantine, KILLER, now_s=100.1)
    quarantine.died("a", [], CRASHED, 101)
    assert held(quarantine, KILLER, now_s=500)


def test_a_failure_that_killed_nothing_is_soon_forgotten():
    quarantine = Quarantine()
    quarantine.failed("a", KILLER, 100)
    assert not held(quarantine, KILLER, now_s=103)
    quarantine.died("a", [], CRASHED, 200)
    assert not held(quarantine, KILLER, now_s=201)


def test_an_ordinary_restart_blames_nobody():
    everyone = CHAT, BOOK, SMALL_EVAL, attempt("picture", 900, media_items=1)
    assert not held(after_outage(*everyone, cause=WENT_AWAY, served=[SMALL_EVAL]), *everyone)


def test_ordinary_restarts_in_a_row_blame_no_ordinary_request():
    quarantine = after_outage(CHAT, cause=WENT_AWAY)
    quarantine.died("a", [CHAT], WENT_AWAY, 500)
    assert not held(quarantine, CHAT, now_s=501)


def test_a_killer_may_take_the_whole_server_before_it_can_report():
    assert held(after_outage(KILLER, cause=WENT_AWAY, served=[SMALL_EVAL]), KILLER)


def test_a_size_that_any_engine_has_served_is_not_suspect_in_any_later_restart():
    quarantine = Quarantine()
    quarantine.served("b", KILLER)
    for at_s in (100, 200, 300):
        quarantine.died("a", [SMALL_EVAL], WENT_AWAY, at_s)
        quarantine.recovered("a", at_s + 10)
        assert not held(quarantine, SMALL_EVAL, KILLER, now_s=at_s + 11)


@pytest.mark.parametrize("cause", [WENT_AWAY, CRASHED])
def test_a_hold_spares_the_sizes_that_were_served(cause):
    served, larger = (attempt(tokens, tokens, prompt_logprobs=0) for tokens in (3900, 3901))
    assert held(after_outage(KILLER, cause=cause, served=[served]), KILLER, served, larger) == [
        KILLER,
        larger,
    ]


def test_a_served_size_is_held_only_after_it_has_been_in_two_crashes():
    twin, triplet = (attempt(name, 4000, prompt_logprobs=0) for name in ("twin", "triplet"))
    quarantine = after_outage(KILLER, served=[KILLER])
    assert held(quarantine, KILLER, twin, triplet) == [KILLER]
    quarantine.died("a", [twin], CRASHED, 500)
    assert held(quarantine, triplet, CHAT, now_s=501) == [triplet]


@pytest.mark.parametrize(("cause", "models"), [(CRASHED, {"m"}), (WENT_AWAY, set())])
def test_a_crash_on_logits_is_remembered_until_it_is_cleared(cause, models):
    quarantine = after_outage(KILLER, cause=cause)
    assert not held(quarantine, KILLER, now_s=1e6)
    assert quarantine.killed_by_logits == models
    quarantine.clear()
    assert not quarantine.killed_by_logits


def test_a_stall_is_blamed_only_on_what_was_seen_to_start():
    assert not held(after_outage(BOOK, KILLER, cause=STALLED), BOOK, KILLER)
    assert held(after_outage(BOOK._replace(started=True), KILLER, cause=STALLED), BOOK, KILLER) == [BOOK]


def test_the_errors_that_end_a_stall_change_no_verdict():
    quarantine = Quarantine()
    quarantine.died("a", [KILLER], STALLED, 100)
    quarantine.failed("a", KILLER, 101)
    quarantine.died("a", [], CRASHED, 101)
    assert not held(quarantine, KILLER, now_s=101)


def test_a_request_that_may_hang_engines_at_once_is_held_the_second_time():
    quarantine = after_outage(CHAT, BOOK, cause=STALLED)
    quarantine.died("b", [CHAT], STALLED, 500)
    quarantine.died("c", [BOOK], STALLED, 500)
    assert held(quarantine, CHAT, BOOK, now_s=501) == [BOOK]


def test_clearing_ends_every_hold_even_while_the_engine_is_away():
    quarantine = Quarantine()
    quarantine.failed("a", KILLER, 100)
    quarantine.died("a", [], CRASHED, 100)
    quarantine.clear()
    quarantine.died("a", [], CRASHED, 101)
    assert not held(quarantine, KILLER, now_s=101)


@pytest.mark.parametrize("suspect", [BOOK, attempt("album", 9000, media_items=40), attempt("n", 10, n=5000)])
def test_other_hazards_are_blamed_only_beyond_what_was_served(suspect):
    assert held(after_outage(CHAT, suspect), CHAT, suspect) == [suspect]
    assert not held(after_outage(CHAT, suspect, served=[suspect]), CHAT, suspect)


def test_a_harmless_looking_request_is_held_after_its_second_crash():
    quarantine, other = after_outage(CHAT), attempt("other", 500)
    assert not held(quarantine, CHAT)
    quarantine.died("a", [CHAT, other], CRASHED, 500)
    assert held(quarantine, CHAT, other, now_s=501) == [CHAT]


def test_being_served_in_between_clears_it():
    quarantine = after_outage(CHAT)
    quarantine.served("a", CHAT)
    quarantine.died("a", [CHAT], CRASHED, 500)
    assert not held(quarantine, CHAT, now_s=501)


def test_a_request_that_outlives_a_false_alarm_is_cleared_but_not_by_another_engine():
    quarantine = after_outage(KILLER, SMALL_EVAL, cause=WENT_AWAY)
    quarantine.served("a", KILLER)
    assert not held(quarantine, KILLER, SMALL_EVAL)
    quarantine = after_outage(KILLER)
    quarantine.served("b", KILLER)
    assert held(quarantine, KILLER)


def test_a_request_that_finishes_on_a_draining_engine_is_cleared():
    quarantine = Quarantine()
    quarantine.died("a", [KILLER], WENT_AWAY, 100)
    quarantine.served("a", KILLER)
    assert not held(quarantine, KILLER, now_s=101)

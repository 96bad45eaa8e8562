"""Each number earns its place: with the value that does away with it, the test beside it fails."""

from functools import partial
from math import inf

import pytest

from kvgate_policies import tuning
from kvgate_policies.predictors import output_length
from kvgate_policies.settings import Slo
from tests.scheduler import test_admission as admission
from tests.scheduler import test_learning as learning
from tests.scheduler import test_ledger as ledger
from tests.scheduler import test_levels as levels
from tests.scheduler import test_pacing as pacing
from tests.scheduler import test_placement as placement
from tests.scheduler import test_refusals as refusals
from tests.scheduler import test_sessions as sessions
from tests.scheduler import test_under_load as under_load

HUGE = 10**9
chunks_suit = pacing.test_a_long_prompt_goes_in_chunks_that_suit_the_service_levels
chunks_stop = pacing.test_chunks_stop_for_a_while_after_a_run_of_misses_but_not_for_rare_ones
batch_leaves_room = admission.test_batch_leaves_room_only_while_there_is_other_traffic
refused_in_time = refusals.test_a_client_is_refused_before_it_hangs_up_and_a_burst_is_told_different_times
no_false_limit = admission.test_a_limit_on_sequences_is_not_inferred_from_a_moment_or_from_a_full_pool
outliers = learning.test_one_outlier_moves_nothing_but_a_lasting_change_is_followed_at_once
cold_lengths = learning.test_before_any_traffic_both_a_short_answer_and_long_reasoning_are_allowed_for
hit_audit = sessions.test_sessions_are_given_up_for_a_while_only_if_the_engine_goes_on_counting_no_hits
long_reasoning = partial(under_load.test_long_reasoning_is_forecast_from_a_cold_start, under_load.CARD, True)

WITHOUT = {
    "FORECAST_DEVIATIONS": (0, long_reasoning),
    "LUCKY_DEVIATIONS": (
        0,
        refusals.test_a_wait_for_memory_is_not_given_up_while_a_short_answer_could_end_it,
    ),
    "STRICT_HYBRID_FILL": (1, admission.test_strict_leaves_a_margin_in_a_cache_whose_cost_is_only_fitted),
    "HYBRID_SPARE": (0, under_load.test_long_shared_prefixes_keep_hitting_in_a_sliding_window_cache),
    "BATCH_FILL": (1, batch_leaves_room),
    "FOREGROUND_S": (0, batch_leaves_room),
    "HANDICAP": (0, admission.test_under_a_deadline_a_cheap_request_goes_before_a_dear_one_that_came_first),
    "BIG_POOL_SHARE": (
        1,
        partial(
            under_load.test_a_prompt_of_three_fifths_of_the_pool_starts_within_two_minutes_of_an_endless_overload,
            100,
        ),
    ),
    "AGING_COSTS": (0, admission.test_with_no_deadline_a_dear_request_is_passed_for_a_while_and_no_longer),
    "STARVATION_S": (inf, levels.test_a_lower_class_is_not_starved_by_an_overload_above_it),
    "NEAR_TIE_STEPS": (0, placement.test_a_few_cached_blocks_do_not_outweigh_the_load),
    "PATIENT_CHUNKS": (1, levels.test_a_chat_waits_out_well_under_half_its_deadline_for_a_patient_chunk),
    "ROUND_TOKENS": (inf, admission.test_tenants_share_by_weighted_tokens_and_not_by_requests),
    "LOOKAHEAD_REQUESTS": (
        1,
        admission.test_a_big_request_that_has_waited_has_room_made_but_what_will_be_gone_by_then_still_passes,
    ),
    "CLIENT_TIMEOUT_SHARE": (1, refused_in_time),
    "UNSTREAMED_RISK": (
        0,
        refusals.test_an_unstreamed_request_may_start_later_once_answers_are_known_to_be_long,
    ),
    "DEADLINE_MARGIN_CHUNKS": (0, refusals.test_a_request_is_not_started_at_the_very_last_moment),
    "PROBE_GAP_S": (inf, refusals.test_a_slow_spell_does_not_leave_the_gate_refusing_for_ever),
    "RETRY_JITTER": (0, refused_in_time),
    "CHUNK_SHARE": (HUGE, partial(chunks_suit, Slo(stall_s=3), 1, 2)),
    "CHUNK_STEPS": (HUGE, partial(chunks_suit, Slo(), 0.3, 0.6)),
    "MIN_CHUNK_LEADS": (0, partial(chunks_suit, Slo(ttft_s=30, stall_s=0.01), 0.02, 0.1)),
    "LOOKAHEAD_LEADS": (0, pacing.test_the_next_prefill_is_sent_just_before_the_last_one_ends),
    "BATCHED_SHARE": (
        0,
        under_load.test_a_crowd_of_short_streams_is_served_nearly_as_fast_as_by_the_bare_engine,
    ),
    "LOOSE_CHUNKS": (0, pacing.test_an_offline_job_keeps_the_engine_well_supplied),
    "DECODE_SHARE_OF_TPOT": (
        inf,
        under_load.test_a_batch_that_fits_the_pool_is_still_kept_from_decoding_too_slowly,
    ),
    "CHUNK_MISSES": (inf, chunks_stop),
    "CHUNK_HIT_CREDIT": (0, chunks_stop),
    "HIT_MEMORY_POOLS": (1e-3, hit_audit),
    "LEAST_HIT_RATE": (0, hit_audit),
    "AUDIT_COOLDOWN_S": (0, chunks_stop),
    "REFERENCE_STREAMS": (1, ledger.test_one_stream_that_stalls_does_not_stop_the_count_of_steps),
    "OPENING_EVENTS": (0, ledger.test_a_newcomers_opening_events_are_not_steps),
    "SCRAPE_SKEW_STEPS": (0, ledger.test_a_scrape_that_is_a_little_ahead_of_the_streams_adds_no_steps),
    "STALE_SCRAPE_S": (
        inf,
        admission.test_load_that_bypasses_the_gate_counts_as_taken_until_its_reading_is_stale,
    ),
    "PLATEAU_STEPS": (0, no_false_limit),
    "PLATEAU_USAGE": (1, no_false_limit),
    "STUCK_PREFILL_RATIO": (inf, pacing.test_a_prefill_that_is_stuck_holds_others_up_only_for_a_while),
    "SHARING_PREFILLS": (0, pacing.test_prefills_that_share_a_step_are_not_late_until_all_of_them_are_due),
    "STRETCH_STEPS": (1, ledger.test_events_that_arrive_in_bunches_give_the_mean_step),
    "LIGHT_STEP_TOKENS": (0, learning.test_a_little_prefill_that_hides_in_decode_steps_is_not_taken_for_free),
    "BUSY_STEP_TOKENS": (inf, learning.test_steps_full_of_prefill_are_not_taken_for_slow_decoding),
    "LEAST_INTERVAL_SHARE": (
        0,
        learning.test_an_engine_far_faster_than_the_first_guess_is_learned_from_mixed_intervals,
    ),
    "TRUSTED_SAMPLES": (1, sessions.test_one_return_does_not_make_a_client_an_agent),
    "TELLING_TOKENS": (0, learning.test_short_prompts_alone_predict_nothing_of_long_ones),
    "MEMORY_SAMPLES": (inf, learning.test_a_drift_in_speed_is_followed),
    "SETTLED_SAMPLES": (inf, outliers),
    "OUTLIER_RATIO": (inf, outliers),
    "OUTLIERS_IN_A_ROW": (inf, outliers),
    "SAMPLE_VARIANCE": (1e-12, learning.test_prompts_of_one_length_leave_the_cost_of_others_plausible),
    "TOKEN_GAP_MEMORY_STEPS": (0, ledger.test_one_slow_stretch_hardly_moves_the_time_between_tokens),
    "FULL_CONTEXT_WEIGHT": (
        0,
        learning.test_a_hybrid_cache_that_has_seen_only_short_sequences_keeps_the_stated_cost_of_a_full_one,
    ),
    "MEMORY_REQUESTS": (HUGE, learning.test_answer_lengths_are_learned_and_follow_a_shift),
    "PARENT_WEIGHT": (HUGE, learning.test_a_new_tenant_is_judged_like_the_rest_until_it_has_a_history),
    "USUAL_OUTPUT_TOKENS": (1, cold_lengths),
    "OUTPUT_SIGMA": (0.3, cold_lengths),
    "RESIDENT_FILL": (1, sessions.test_a_newcomer_does_not_take_the_room_that_residents_need_to_grow),
    "RESIDENT_LIMIT": (inf, sessions.test_residents_that_outgrow_the_pool_lose_one_of_their_number),
    "PAUSE_MARGIN": (1, sessions.test_room_is_kept_for_a_little_longer_than_the_pauses_that_pay),
    "WAIT_REFILLS": (inf, sessions.test_a_client_that_states_no_timeout_waits_only_while_that_pays),
    "ROTATION_SHARE": (
        inf,
        sessions.test_when_rotation_cannot_keep_up_only_new_sessions_are_refused_the_newest_first,
    ),
    "REBUILD_STRETCH": (1, sessions.test_a_session_enters_early_enough_for_a_rebuild_that_shares_the_engine),
    "BYSTANDER_STEPS": (0, sessions.test_a_short_conversation_of_the_same_client_does_not_wait_either),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", [name for name in vars(tuning) if name.isupper()])
def test_a_test_fails_without(name, monkeypatch):
    absent, test = WITHOUT[name]
    monkeypatch.setattr(tuning, name, absent)
    monkeypatch.setattr(output_length, "_cold_hazard", output_length._cold_hazard.__wrapped__)
    with pytest.raises(AssertionError):
        test()

import pytest

from kvgate_policies.endpoint.info import EndpointId
from tests.scheduler.rig import A, B, Rig, pool


def speeds(rig):
    return {each.pool: each.prefill_tokens_per_s for each in rig.scheduler.report(rig.now_s).pools}


def test_a_new_endpoint_starts_from_the_speeds_of_a_peer_with_its_model():
    rig, stranger = Rig(), EndpointId("c")
    rig.teach_speed()
    rig.scheduler.open_endpoint(B, pool(), rig.now_s)
    rig.scheduler.open_endpoint(stranger, pool(models=frozenset({"other"})), rig.now_s)
    assert speeds(rig)[B] == speeds(rig)[A] == pytest.approx(10_000, rel=0.3)
    assert speeds(rig)[stranger] is None


def test_a_slower_newcomer_learns_its_own_speed_and_leaves_its_peers_alone():
    rig = Rig()
    rig.teach_speed()
    before = speeds(rig)[A]
    rig.scheduler.open_endpoint(B, pool(), rig.now_s)
    rig.scheduler.close_endpoint(A, rig.now_s)
    for tokens in (100, 4000, 2000, 500) * 5:
        rig.finish(rig.prefill(tokens, 0.01 + tokens / 2500))
    assert speeds(rig) == {A: before, B: pytest.approx(2500, rel=0.3)}

import pytest

from kvgate.gpu.headroom import Headroom
from kvgate.gpu.memory import GpuMemory


def see(headroom, now_s, *free):
    headroom.observe([GpuMemory(f"GPU-{i}", "", 10_000, each) for i, each in enumerate(free)], now_s)
    return headroom.tightest_bytes


@pytest.fixture
def after_spike():
    """1700 were free, and the engine has kept 1200 of them."""
    headroom = Headroom(lag_s=3)
    see(headroom, 0, 1700)
    headroom.spike(1200, 1)
    see(headroom, 2, 500)
    return headroom


def test_unknown_until_read_then_the_tightest_gpu():
    headroom = Headroom(lag_s=3)
    assert headroom.tightest_bytes is None
    assert see(headroom, 0, 1900, 170, 1900) == 170


def test_what_the_engine_kept_is_still_headroom(after_spike):
    assert see(after_spike, 1000, 500) == 1700


def test_a_stranger_lowers_it_until_it_leaves(after_spike):
    assert see(after_spike, 10, 100) == 1300
    assert see(after_spike, 20, 500) == 1700


def test_steady_spikes_do_not_hide_a_stranger(after_spike):
    for second in range(3, 20):
        after_spike.spike(1200, second)
        see(after_spike, second, 500)
    assert see(after_spike, 20, 100) == 1300


def test_a_fall_beyond_the_spike_is_a_strangers():
    headroom = Headroom(lag_s=3)
    see(headroom, 0, 1700)
    headroom.spike(300, 1)
    assert see(headroom, 2, 400) == 700


def test_credit_that_was_not_used_runs_out():
    headroom = Headroom(lag_s=3)
    see(headroom, 0, 1700)
    headroom.spike(1200, 1)
    see(headroom, 5, 1700)
    assert see(headroom, 6, 700) == 700


def test_memory_handed_back_is_not_counted_twice_and_can_be_kept_again(after_spike):
    assert see(after_spike, 10, 1700) == 1700
    after_spike.spike(1200, 11)
    assert see(after_spike, 12, 500) == 1700

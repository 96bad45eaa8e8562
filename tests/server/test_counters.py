import os

from kvgate.coordinator import counters
from kvgate.coordinator.counters import Counters
from kvgate.protocol.memory_file import open_memory_file


def test_the_other_side_reads_a_count_as_it_grows():
    worker, coordinator = Counters(file := open_memory_file()), Counters(file)
    os.close(file)
    seen = coordinator[slot := worker.take()]
    worker[slot][0] += 7
    assert seen[0] == 7


def test_a_long_stream_keeps_its_slot_while_the_others_go_round(monkeypatch):
    monkeypatch.setattr(counters, "_SLOTS", 4)
    slots = Counters()
    slots[lasting := slots.take()][0] = 500
    for _ in range(10):
        brief = slots.take()
        assert slots[brief][0] == 0
        slots[brief][0] = 3
        slots.give_back(brief)
    assert slots[lasting][0] == 500

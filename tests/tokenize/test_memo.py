"""Workers share what they have counted, and none can make another wrong."""

import json
import os
import subprocess
import sys
from mmap import mmap
from pathlib import Path
from random import Random

import pytest

from kvgate.tokenize import memo
from kvgate.tokenize.memo import Memo
from tests.tokenize.test_resume import END, TEMPLATE, added, write_merging_tokenizer

SIZE_BYTES = 1 << 18

# It loads as many other tokenizers first as it is told to, as workers need not load them in one order.
WORKER = """
import asyncio, json, sys
from kvgate.tokenize import memo
from kvgate.tokenize.estimator import Estimator
from kvgate.tokenize.settings import PricingSettings
from kvgate.tokenize.tokenizer import load_tokenizers
from tests.tokenize.bytewise import MODEL, read
from tests.tokenize.shapes import chat, say

async def main(descriptor, folder, others):
    memo.attach(int(descriptor))
    for _ in range(int(others)):
        load_tokenizers(folder)
    estimator, model = Estimator(PricingSettings(tokenizer=folder)), MODEL._replace(max_model_len=10**6)
    estimator.prepare(model).finished.wait()
    hashes, messages = [], [say("user", f"{n} " * 999) for n in range(20)]
    for salt in (None, "salt"):
        request = await read(estimator, chat(*messages, cache_salt=salt))
        hashes.append(list((await estimator.count(request, model, None)).prompts[0].block_hashes))
    print(json.dumps([hashes, memo.current()._head[0]]))

asyncio.run(main(*sys.argv[1:]))
"""

# Each value follows from its key, so a wrong one shows.
RACER = """
import random, sys
from kvgate.tokenize import memo

memo._MEMO_BYTES = int(sys.argv[2])
memo.attach(int(sys.argv[1]))
print(flush=True)
sys.stdin.read()
hits = 0
for key in random.choices(range(-100, 100), k=30_000):
    value, found = b"%d," % key * (300 + key), memo.current().get(key)
    assert found in (None, value)
    hits += found == value
    if found is None:
        memo.current().put(key, value)
assert 0 < hits < 30_000
"""


@pytest.fixture(params=["memfd", "unlinked file"])
def descriptor(request, monkeypatch):
    if request.param != "memfd":
        monkeypatch.delattr(os, "memfd_create", raising=False)
    descriptor = memo.create_shared()
    yield descriptor
    os.close(descriptor)


def start(program, descriptor, *args):
    return subprocess.Popen(
        [sys.executable, "-c", program, str(descriptor), *map(str, args)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONHASHSEED": "7"},
        pass_fds=[descriptor],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )


def test_a_second_worker_gets_the_same_hashes_and_redoes_nothing(descriptor, tmp_path):
    folder = write_merging_tokenizer(tmp_path, TEMPLATE, [added(END)])
    first, second = (json.loads(start(WORKER, descriptor, folder, n).communicate()[0]) for n in (0, 1))
    (plain, salted), written_bytes = first
    assert len(plain) == len(salted) > 0
    assert plain != salted
    assert written_bytes > 0
    assert second == first
    assert os.fstat(descriptor).st_nlink == 0


def test_workers_that_race_never_read_a_wrong_value(descriptor):
    racers = [start(RACER, descriptor, SIZE_BYTES // 2) for _ in range(2)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.close()
    for racer in racers:
        with racer:
            assert racer.wait() == 0


def test_whatever_a_dying_worker_leaves_is_a_miss_and_is_mended():
    memory, rng = mmap(-1, SIZE_BYTES), Random(0)
    cache, values = Memo(memory), {key: rng.randbytes(2000) for key in range(-50, 50)}
    misses = 0
    for _ in range(50):
        for key, value in values.items():
            if cache.get(key) != value:
                cache.put(key, value)
                assert cache.get(key) == value
        for end in (cache._ring_start, SIZE_BYTES):
            at = rng.randrange(8, end - 40)
            memory[at : at + 40] = rng.randbytes(40)
        found = {key: cache.get(key) for key in values}
        assert all(found[key] in (None, values[key]) for key in values)
        misses += list(found.values()).count(None)
    assert misses > 0


def test_a_value_in_use_outlasts_any_number_of_others():
    cache = Memo(mmap(-1, SIZE_BYTES))
    cache.put(-1, b"used")
    cache.put(-2, b"unused")
    for key in range(1000):
        cache.put(key, bytes(5000))
        assert cache.get(-1) == b"used"
    assert cache.get(-2) is None


def test_a_huge_value_pushes_nothing_out():
    cache = Memo(mmap(-1, SIZE_BYTES))
    cache.put(1, b"small")
    cache.put(2, bytes(SIZE_BYTES))
    assert (cache.get(1), cache.get(2)) == (b"small", None)

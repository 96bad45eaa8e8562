"""A resumed count, and its hashes, equal those made from scratch."""

import asyncio
import json
from array import array
from mmap import mmap

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvgate.routes.table import find_route
from kvgate.tokenize import estimator as estimating
from kvgate.tokenize import memo, resume
from kvgate.tokenize.tokenizer import load_tokenizers
from tests.tokenize.bytewise import MODEL, Backend, read, write_tokenizer
from tests.tokenize.shapes import chat, completion, say

END = "<|end|>"
TEMPLATE = "{% for m in messages %}{{ m.role[0] }} {{ m.content }}<|end|>\n{% endfor %}"
# As Qwen's does with reasoning, this one writes a message otherwise once another follows it.
REWRITING = "{% for m in messages %}{{ m.content if loop.last else m.content[::2] }}<|end|>{% endfor %}"
FRAME = {"before": [1, 2], "after": [3]}
PIECES = ["a", "b", "ab", " ", "  ", "\n", "é", "\u0101", "\x01", "🙂", END, "<|end", "|>", "<", "<x>", "x"]


def added(content, **flags):
    plain = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized"), False)
    return {"content": content, "special": True} | plain | flags


def write_merging_tokenizer(folder, template, tokens, *, metaspace=False):
    """Unlike the bytewise one, it would give other ids for a text that was cut in the wrong place."""
    write_tokenizer(folder, template)
    fields = json.loads((folder / "tokenizer.json").read_text())
    model = fields["model"]
    model["merges"] = [["a", "b"], ["Ġ", "a"], ["Ġ", "Ġ"], ["<", "|"], ["b", "<"], ["ab", "ab"]]
    for text in [*map("".join, model["merges"]), "▁"]:
        model["vocab"][text] = len(model["vocab"])
    fields["added_tokens"] = [token | {"id": len(model["vocab"]) + at} for at, token in enumerate(tokens)]
    frame = {name: {"id": name, "ids": ids, "tokens": [name] * len(ids)} for name, ids in FRAME.items()}
    single = [{"SpecialToken": {"id": name, "type_id": 0}} for name in FRAME]
    single.insert(1, {"Sequence": {"id": "A", "type_id": 0}})
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
    fields["post_processor"] = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": pair,
        "special_tokens": frame,
    }
    if metaspace:
        fields["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"}
    (folder / "tokenizer.json").write_text(json.dumps(fields))
    return str(folder)


@pytest.fixture(autouse=True)
def tiny_segments(monkeypatch):
    """With a memo so small that it keeps evicting."""
    monkeypatch.setattr(resume, "SEGMENT_CHARS", 6)
    monkeypatch.setattr(resume, "SEGMENT_BLOCKS", 2)
    monkeypatch.setattr(memo, "_memo", memo.Memo(mmap(-1, 30_000)))


@pytest.fixture
def roomy_memo(monkeypatch):
    monkeypatch.setattr(memo, "_memo", memo.Memo(mmap(-1, 16 << 20)))


def query(texts, special=False):
    return {"messages": [say("user", text) for text in texts], "add_special_tokens": special}


texts = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)
edits = st.lists(st.tuples(st.sampled_from([99, 99, 99, 0, 1, 3]), st.lists(texts, max_size=4)), max_size=8)
reusing_fixtures = settings(suppress_health_check=list(HealthCheck), deadline=None, derandomize=True)


@pytest.mark.parametrize(
    ("template", "tokens", "metaspace"),
    [
        (TEMPLATE, [added(END)], False),
        (TEMPLATE, [added(END)], True),
        (TEMPLATE, [added(END, rstrip=True), added("<x>", lstrip=True, rstrip=True)], False),
        (TEMPLATE, [added(END), added("x", single_word=True)], False),
        (REWRITING, [added(END)], False),
    ],
)
def test_ids_equal_a_count_from_scratch(tmp_path, template, tokens, metaspace):
    folder = write_merging_tokenizer(tmp_path, template, tokens, metaspace=metaspace)
    (local,) = load_tokenizers(folder)
    assert local._separator == END

    @reusing_fixtures
    @given(edits, st.booleans())
    def each_turn(turns, special):
        history = []
        for kept, new in turns:
            history = history[:kept] + new
            text = local._templates["default"].render(query(history))
            assert local.ids(query(history, special)) == local._encode(text, special)

    each_turn()


@reusing_fixtures
@given(st.lists(st.tuples(st.integers(0, 60), st.lists(st.integers(0, 1)), st.integers(1, 3), st.booleans())))
def test_hashes_equal_those_from_scratch(turns):
    ids = array("I")
    for kept, new, block_tokens, seed in turns:
        ids = ids[:kept] + array("I", new)
        link, expected = seed, []
        for end in range(block_tokens, len(ids) + 1, block_tokens):
            expected.append(link := hash((link, ids[end - block_tokens : end].tobytes())))
        assert resume.chain_hashes(ids, block_tokens, seed).tolist() == expected


@pytest.mark.parametrize(
    "tokens",
    [
        [],
        [added(END, lstrip=True)],
        [added(END, single_word=True)],
        [added(END, normalized=True)],
        [added(END), added("b<|")],
        [added(END), added(f"x{END}x")],
    ],
)
def test_no_cut_is_made_at_a_token_that_depends_on_its_neighbours(tokens):
    assert resume.separator_in(f"Hi{END}", tokens) is None


@pytest.mark.parametrize("special", [False, True])
def test_only_what_is_new_is_encoded_unless_the_salt_differs(tmp_path, roomy_memo, special):
    (tokenizer,) = load_tokenizers(write_merging_tokenizer(tmp_path, TEMPLATE, [added(END)]))
    encoded, encode = [], tokenizer._encode
    tokenizer._encode = lambda text, special: encoded.append(text) or encode(text, special)
    history = [f"message {number}" for number in range(20)]
    tokenizer.ids(query(history, special), "salt")
    encoded.clear()
    tokenizer.ids(query([*history, "news"], special), "salt")
    assert "".join(encoded) == f"{END}\nu news{END}\n"
    tokenizer.ids(query(history, special), "another salt")
    assert "message 0" in "".join(encoded)


async def test_ids_are_kept_for_chunks_only_while_there_is_room(make_estimator, monkeypatch):
    monkeypatch.setattr(estimating, "_MAX_KEPT_IDS", 150)
    estimator, (path, fields) = make_estimator(), completion("a" * 100)

    async def counted():
        request = await read(estimator, (path, fields))
        assert (await estimator.count(request, MODEL, Backend())).sliceable
        return request

    first, second = await counted(), await counted()
    assert second.token_ids is None
    body = json.dumps(fields).encode()
    assert await estimator.recount(find_route("POST", path), body, MODEL, Backend()) == first.token_ids
    del first
    assert (await counted()).token_ids is not None


async def test_the_estimator_resumes_a_conversation(make_estimator, tmp_path, roomy_memo):
    estimator = make_estimator(tokenizer=write_merging_tokenizer(tmp_path, TEMPLATE, [added(END)]))
    await asyncio.to_thread(estimator.prepare(MODEL).finished.wait)

    async def bytes_added(**fields):
        before = memo.current()._head[0]
        await estimator.count(await read(estimator, chat(say("user", "Hello there"), **fields)), MODEL, None)
        return memo.current()._head[0] - before

    first = await bytes_added()
    assert first > 0
    assert [await bytes_added(), await bytes_added(cache_salt="mine")] == [0, first]


async def test_a_turn_goes_to_a_thread_only_if_much_is_new_or_it_has_many_values(
    make_estimator, tmp_path, roomy_memo, monkeypatch
):
    estimator = make_estimator(tokenizer=write_merging_tokenizer(tmp_path, TEMPLATE, [added(END)]))
    model = MODEL._replace(max_model_len=10**6, hash_block_tokens=256)
    await asyncio.to_thread(estimator.prepare(model).finished.wait)
    jobs, submit = [], estimator._threads.submit
    monkeypatch.setattr(estimator._threads, "submit", lambda *job: jobs.append(job) or submit(*job))

    async def hops(*messages, **fields):
        jobs.clear()
        cost = await estimator.count(await read(estimator, chat(*messages, **fields)), model, None)
        assert cost.prompts[0].block_hashes
        return len(jobs)

    history = [say("user", f"{number} " * 500) for number in range(50)]
    assert await hops(*history) == 1
    assert await hops(*history, say("user", "News")) == 0
    assert await hops(*history, say("user", "x" * 20_000)) == 1
    assert await hops(*history, unread=[0] * 20_000) == 2

"""What holds for every store."""

import signal
import subprocess
import sys
from datetime import UTC, datetime

import pytest
import trio
from memory import calls
from memory.calls import ADA, BOB, agent_with, quotes, small_talk, texts

from pipeflow.memory import CallerMemory, Turn
from pipeflow.memory.store import MATCHES, RECENT
from pipeflow.testing import ScriptedLLM, chat


async def test_turns_come_back_in_order_with_their_time_and_speaker(store):
    turns = [
        Turn("caller", "I moved to Oslo", datetime(2026, 3, 4, 9, 30, tzinfo=UTC), "first"),
        Turn("agent", "Congratulations", datetime(2026, 3, 4, 9, 31, tzinfo=UTC), "first"),
    ]
    await store.save(ADA, turns)
    assert await store.recall(ADA, "") == turns


async def test_an_old_turn_is_recalled_only_when_it_fits_the_query(store):
    await store.save(ADA, [Turn("caller", "My dog is Biscuit"), *small_talk()])
    assert "My dog is Biscuit" in await texts(store, query="Which dog?")
    assert await texts(store, query="weather") == [turn.text for turn in small_talk()]


@pytest.mark.parametrize(
    ("said", "query"),
    [("Я живу в Москве", "москве"), ("我住在北京", "北京"), ("मुझे किताब चाहिए", "किताब")],
)
async def test_other_scripts_are_found(store, said, query):
    await store.save(ADA, [Turn("caller", said), *small_talk()])
    assert said in await texts(store, query=query)


async def test_a_recall_is_bounded(store):
    await store.save(ADA, small_talk(80))
    assert RECENT <= len(await store.recall(ADA, "filler")) <= RECENT + 2 * MATCHES


async def test_a_long_call_under_way_does_not_crowd_out_the_last_one(store):
    await store.save(ADA, [Turn("caller", "Filler before", call="a"), *small_talk(105, call="b")])
    assert await texts(store, query="filler", except_call="b") == ["Filler before"]


async def test_callers_with_similar_ids_are_kept_apart(store):
    callers = [
        ADA,
        ADA[1:],
        "_" + ADA[1:],
        f" {ADA}",
        "a@b.c",
        "A@b.c",
        "%",
        "' OR ''='",
        "é" * 256,
    ]
    for caller in callers:
        await store.save(caller, [Turn("caller", f"secret of {caller}")])
    for caller in callers:
        assert await texts(store, caller, "secret") == [f"secret of {caller}"]


async def test_a_search_never_finds_another_callers_turn(store):
    await store.save(BOB, [Turn("caller", "My dog is Rex")])
    await store.save(ADA, small_talk())
    assert await texts(store, query="dog Rex") == [turn.text for turn in small_talk()]


async def test_text_is_never_query_syntax(store):
    odd = [
        '" OR * NOT (',
        "terms:x NEAR(a b) ^c",
        "'; DROP TABLE pipeflow_turns; --",
        "a:* & !b %s ?",
    ]
    await store.save(ADA, [*(Turn("caller", text) for text in odd), *small_talk()])
    for text in odd:
        assert text in await texts(store, query=text)


async def test_characters_that_a_database_refuses_are_replaced(store):
    await store.save(ADA, [Turn("caller", "a\0b\ud800c")])
    assert await texts(store) == ["a\ufffdb\ufffdc"]


async def test_a_save_that_is_retried_is_recalled_once(store):
    turn = Turn("caller", "Hello")
    await store.save(ADA, [turn])
    await store.save(ADA, [turn])
    assert await texts(store) == ["Hello"]


async def test_forgetting_removes_one_caller_only(store):
    await store.save(ADA, [Turn("caller", "My dog is Biscuit"), *small_talk()])
    await store.save(BOB, [Turn("caller", "Hello")])
    await store.forget(ADA)
    await store.forget("a stranger")
    assert await texts(store, query="dog") == []
    assert await texts(store, BOB) == ["Hello"]


async def test_a_missing_id_is_refused(store):
    for caller in ["", "  ", "a\n", "x" * 257, None]:
        for job in (store.save(caller, []), store.recall(caller, ""), store.forget(caller)):
            with pytest.raises((TypeError, ValueError), match="caller's id"):
                await job


async def test_many_calls_share_a_new_store(store):
    async with trio.open_nursery() as nursery:
        for caller in "abcdefgh":
            nursery.start_soon(store.save, caller, [Turn("caller", caller)])
            nursery.start_soon(store.recall, caller, caller)
    assert [await texts(store, caller) for caller in "abcdefgh"] == [[c] for c in "abcdefgh"]


async def test_the_next_call_knows_the_last_one(store):
    async def call(line, reply):
        memory = CallerMemory(store, caller=ADA, recall_timeout=30)
        return await chat(agent_with(memory, ScriptedLLM([reply])), [line])

    first = await call("I live in Oslo", "Noted.")
    second = await call("Hello again", "Hello.")
    assert "Nothing is known" in first.requests[0][0]["content"]
    assert quotes(second.requests[0]) == [("caller", "I live in Oslo"), ("agent", "Noted.")]


async def test_kill_9_loses_only_the_turn_under_way(store, place):
    with subprocess.Popen([sys.executable, calls.__file__, *place]) as process:
        try:
            with trio.fail_after(60):
                while "Tell me a story" not in await texts(store):
                    await trio.sleep(0.05)
        finally:
            process.kill()
    assert process.returncode == -signal.SIGKILL
    assert await texts(store) == ["I live in Oslo", "Noted.", "Tell me a story"]


async def test_forgetting_stops_a_call_under_way_but_not_the_next(store):
    async def script(caller):
        await caller.type("I live in Oslo")
        await caller.listen()
        await store.forget(ADA)
        await caller.type("As I said, Oslo")
        await caller.listen()

    await chat(agent_with(CallerMemory(store, caller=ADA), ScriptedLLM(["A.", "B."])), script)
    assert await texts(store) == []
    await chat(agent_with(CallerMemory(store, caller=ADA), ScriptedLLM(["Hello."])), ["Hi"])
    assert await texts(store) == ["Hi", "Hello."]

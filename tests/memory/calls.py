"""An agent with a memory. Run as a program, it stalls in the middle of its second reply."""

import re
import sys

import trio
from geniffy import AsyncGeniffy

from pipeflow import InputTextRawFrame, LLMContext, LLMContextAggregatorPair, open_pipeline
from pipeflow.memory import CallerMemory, SQLiteStore, Turn
from pipeflow.memory.geniffy import GeniffyStore
from pipeflow.memory.postgres import PostgresStore
from pipeflow.memory.store import RECENT
from pipeflow.testing import ScriptedLLM, ScriptedSTT, ScriptedTTS

ADA, BOB = "+15551234567", "+15557654321"
INSTRUCTIONS = {"role": "system", "content": "Be brief."}


def open_store(kind, where, **options):
    if kind == "geniffy":
        return GeniffyStore(AsyncGeniffy(base_url=where, max_retries=0), **options)
    return {"sqlite": SQLiteStore, "postgres": PostgresStore}[kind](where, **options)


def agent_with(memory, llm, *, pair=None, tools=()):
    async def agent(transport):
        user, assistant = pair or LLMContextAggregatorPair(LLMContext([INSTRUCTIONS], tools))
        hearing = [transport.input(), ScriptedSTT(), user]
        stages = [*hearing, memory, llm, ScriptedTTS(), transport.output(), assistant]
        async with open_pipeline(stages) as pipeline:
            await pipeline.wait()

    return agent


def quotes(request):
    return re.findall(r'^\[.* UTC\] (\w+): "(.*)"$', request[0]["content"], re.M)


def small_talk(count=RECENT, call=""):
    return [Turn("agent", f"Filler {number}", call=call) for number in range(count)]


async def texts(store, caller=ADA, query="", **options):
    return [turn.text for turn in await store.recall(caller, query, **options)]


async def main():
    user, assistant = LLMContextAggregatorPair()
    llm = ScriptedLLM(["Noted.", "word " * 100_000], token_delay=0.01)
    memory = CallerMemory(open_store(*sys.argv[1:]), caller=ADA, recall_timeout=30)
    async with open_pipeline([user, memory, llm, assistant]) as pipeline:
        for line in ["I live in Oslo", "Tell me a story"]:
            await pipeline.queue_frame(InputTextRawFrame(line))
            await pipeline.wait_until_quiet()


if __name__ == "__main__":
    trio.run(main)

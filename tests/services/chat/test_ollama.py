"""Ollama loads a model only while the request that asked for it stays open."""

import trio
from services.chat.dialects import OPENAI, ask
from wire import Answer, http_server

from pipeflow import open_pipeline


async def test_a_load_begins_with_the_call_and_outlasts_it():
    def root(request):
        return Answer([b"Ollama is running"]) if request.target == "/" else Answer(status=404)

    async with http_server(Answer(then="stall"), otherwise=root) as server:
        for _ in range(2):
            async with open_pipeline([OPENAI.llm(server, model="big")]):
                with trio.fail_after(10):
                    while not server.requests:
                        await trio.sleep(0.01)
        await trio.sleep(0.1)
        assert server.stalled == 1
    (load,) = server.requests
    assert (load.target, load.json) == ("/api/generate", {"model": "big"})


async def test_another_server_is_asked_once_and_sent_nothing_to_load():
    async with http_server(OPENAI.reply("Hello.")) as server:
        for _ in range(3):
            await ask(OPENAI.llm(server))
    assert [each.target for each in server.others].count("/") == 1
    assert [each.target for each in server.requests] == [OPENAI.target] * 3

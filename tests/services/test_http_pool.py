import httpcore
import httpx
import trio
from wire import KEY, http_server, sse

from pipeflow import LLMContext, LLMContextFrame, LLMTextFrame, open_pipeline
from pipeflow.services.openai import OpenAILLMService
from pipeflow.services.wire import http

ASK = LLMContextFrame(LLMContext([{"role": "user", "content": "Hi"}]))
WORD = {"choices": [{"index": 0, "delta": {"content": "Hello"}}]}
WHOLE = (WORD, {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}, "[DONE]")


def llm_at(server):
    return OpenAILLMService("model", base_url=server.url, api_key=KEY)


async def until(is_so):
    with trio.fail_after(10):
        while not is_so():
            await trio.sleep(0.01)
    await trio.sleep(0.05)  # for the answer to arrive


async def test_the_connection_is_open_before_the_first_turn_and_serves_later_calls():
    async with http_server(sse(*WHOLE)) as server:
        for _ in range(3):
            async with open_pipeline([llm_at(server)]) as pipeline:
                await until(lambda: server.connections)
                await pipeline.queue_frames([ASK, ASK])
    assert (server.connections, len(server.requests)) == (1, 6)


async def test_the_connection_that_an_interruption_closes_is_replaced_before_the_next_turn():
    async with (
        http_server(sse(WORD, then="stall"), sse(*WHOLE)) as server,
        open_pipeline([llm_at(server)]) as pipeline,
    ):
        await until(lambda: server.connections)
        output = pipeline.output()
        await pipeline.queue_frame(ASK)
        while not isinstance(await output.receive(), LLMTextFrame):
            pass
        await pipeline.interrupt()
        await until(lambda: server.connections == 2)
        await pipeline.queue_frame(ASK)
        await pipeline.wait_until_quiet()
    assert (server.connections, len(server.requests)) == (2, 2)


async def test_a_quiet_call_keeps_its_connection_in_use_without_sending_the_key(monkeypatch):
    monkeypatch.setattr(http, "KEEP_ALIVE", 0.2)
    async with http_server() as server, open_pipeline([llm_at(server)]):
        await until(lambda: len(server.others) >= 3)
    assert KEY not in repr(server.others)


async def test_one_call_s_cookies_never_reach_another():
    answer = sse(*WHOLE)
    answer.headers["set-cookie"] = "session=first"
    async with http_server(answer) as server:
        for _ in range(2):
            async with open_pipeline([llm_at(server)]) as pipeline:
                await pipeline.queue_frame(ASK)
    assert ["cookie" in each.headers for each in server.requests] == [False, False]


async def test_a_connection_that_was_closed_as_it_was_taken_costs_no_retry():
    def hang_up(_):
        raise trio.BrokenResourceError

    async with http_server(hang_up, sse(*WHOLE)) as server:
        llm = OpenAILLMService("model", base_url=server.url, retries=0)
        assert await llm.complete(ASK.context) == "Hello"


async def test_a_request_does_no_more_work_for_other_calls_connections(monkeypatch):
    def counting(connection):
        looks.append(connection)
        return has_expired(connection)

    looks, has_expired = [], httpcore.AsyncHTTPConnection.has_expired
    async with http_server(sse(*WHOLE)) as server:
        async with trio.open_nursery() as nursery:
            for _ in range(20):
                nursery.start_soon(llm_at(server).complete, ASK.context)
        assert (opened := server.connections) > 10
        monkeypatch.setattr(httpcore.AsyncHTTPConnection, "has_expired", counting)
        await llm_at(server).complete(ASK.context)
    assert (len(set(looks)), server.connections) == (1, opened)


async def test_connections_that_a_busy_moment_left_idle_are_closed(monkeypatch):
    pool, url = await http._shared_pool(), httpx.URL("http://localhost")
    async with pool.client_for(url) as latest, pool.client_for(url) as spare:
        pass
    async with pool.client_for(url) as client:
        assert client is latest and not spare.is_closed
    monkeypatch.setattr(http, "LONGEST_IDLE", 0)
    async with pool.client_for(url):
        assert spare.is_closed

import pytest

from pipeflow.services.wire.sse import events_in

LINES = [
    *(": a comment", "", "event: ping", "", "data:", ""),
    *("event: text", "id: 1", "data: é\u2028\x85\x0c", ""),
    *("data:one", "data:  two", "database: no", ""),
    "data: never ended",
]


@pytest.mark.parametrize("ending", ["\n", "\r", "\r\n"])
async def test_events_are_the_same_however_the_bytes_are_cut(ending):
    async def chunks(size):
        for start in range(0, len(body), size):
            yield body[start : start + size]

    body = "".join(line + ending for line in LINES).encode()
    for size in range(1, len(body) + 1):
        assert [each async for each in events_in(chunks(size))] == ["é\u2028\x85\x0c", "one\n two"]

import inspect

import pytest
import trio
import trio.testing

from pipeflow.services.tts import phrases


def run_quickly(test, **options):
    """Sockets need a clock that really runs. On this one, waits take a tenth of their time."""
    clock = trio.testing.MockClock(rate=10)
    clock.jump(100_000)  # as with the real one, so that nothing relies on a start at zero
    return trio.run(test, **options | {"clock": clock})


def pytest_itemcollected(item):
    if "fake" in item.fixturenames and inspect.iscoroutinefunction(item.obj):
        item.add_marker(pytest.mark.trio(run=run_quickly))


@pytest.fixture
def fake(request, monkeypatch):
    monkeypatch.setattr(phrases, "cache", phrases.PhraseCache())  # a port may be used again
    return request.param()

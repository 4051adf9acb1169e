import pytest
import trio

from pipeflow.server.load import Load


@pytest.fixture
async def machine(autojump_clock, nursery, monkeypatch):
    """Each call takes a hundredth of a core."""
    calls, used = [], 0.0

    async def work():
        nonlocal used
        while True:
            await trio.sleep(0.01)
            used += len(calls) * 0.01 / 100

    monkeypatch.setattr("time.thread_time", lambda: used)
    nursery.start_soon((load := Load(calls)).measure)
    nursery.start_soon(work)
    return load, calls


@pytest.mark.parametrize("each_second", [1, 10, 40])
async def test_calls_stop_being_taken_at_the_limit_though_the_average_lags(
    machine, each_second, autojump_clock
):
    load, calls = machine
    while not load.is_above(0.85):
        calls.append("call")
        await trio.sleep(1 / each_second)
    assert 83 <= len(calls) <= 90


@pytest.mark.parametrize(("under_way", "most"), [(0, 110), (20, 105), (70, 90)])
async def test_a_flood_is_turned_away_before_any_sample_has_felt_it(
    machine, under_way, most, autojump_clock
):
    load, calls = machine
    calls += ["call"] * under_way
    await trio.sleep(20)
    while not load.is_above(0.85) and len(calls) < 500:
        calls.append("call")
    assert 80 <= len(calls) <= most
    calls += ["call"] * 2000
    assert not load.is_above(100)


async def test_one_long_stall_is_no_overload_but_steady_lag_is(machine, autojump_clock):
    load, _ = machine
    await trio.sleep(1)
    autojump_clock.jump(30)
    await trio.sleep(0.2)
    assert not load.is_above(0.85)
    for _ in range(20):
        autojump_clock.jump(0.3)
        await trio.sleep(0.01)
    assert load.is_above(0.85)

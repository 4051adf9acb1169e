import runpy
import sys
from types import ModuleType

import pytest
from memory.calls import ADA, agent_with, quotes, texts

from pipeflow.memory import CallerMemory, SQLiteStore, Turn
from pipeflow.testing import ScriptedLLM, simulate_call

AGENT = """
from common import logged, run_call

@logged
async def agent(transport):
    await run_call(transport)
"""


def logged(agent):
    async def wrapper(transport):
        await agent(transport)

    return wrapper


@pytest.fixture
def call(home, monkeypatch):
    """Rings the agent in a file of that name. All of them make their memory in one function."""

    async def run_call(transport):
        await agent_with(CallerMemory(caller=ADA), ScriptedLLM(["OK"]))(transport)

    async def call(file, line):
        (path := home / file).parent.mkdir(exist_ok=True)
        path.write_text(AGENT)
        result = await simulate_call(runpy.run_path(str(path))["agent"], [line])
        return [text for speaker, text in quotes(result.requests[0]) if speaker == "caller"]

    monkeypatch.setitem(sys.modules, "common", common := ModuleType("common"))
    common.run_call, common.logged = run_call, logged
    return call


async def test_each_agent_has_its_own_callers(call):
    assert await call("clinic/bot.py", "My knee hurts") == []
    assert await call("shop/bot.py", "A sofa") == []
    assert await call("clinic/sales.py", "Prices") == []
    assert await call("clinic/bot.py", "Hi") == ["My knee hurts"]


async def test_the_file_that_all_once_shared_stays_with_the_first_agent_to_run(call):
    async with SQLiteStore(SQLiteStore().path.with_name("memory.sqlite3")) as shared:
        await shared.save(ADA, [Turn("caller", "Oslo")])
        assert await call("clinic/bot.py", "My knee hurts") == ["Oslo"]
        assert await call("shop/bot.py", "A sofa") == []
        assert await call("clinic/bot.py", "Hi") == ["Oslo", "My knee hurts"]
        assert "A sofa" not in await texts(shared)


async def test_another_program_does_not_seem_to_forget_an_agents_caller(call):
    await call("clinic/bot.py", "My knee hurts")
    with pytest.raises(FileNotFoundError, match="nothing was forgotten"):
        await SQLiteStore().forget(ADA)


def test_the_library_that_runs_a_program_is_not_taken_for_it():
    assert SQLiteStore().path.name.startswith("memory-test_default_file-")

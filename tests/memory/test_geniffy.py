from datetime import UTC, datetime, timedelta

import pytest
from geniffy import AsyncGeniffy, AuthenticationError, Geniffy, NotFoundError
from memory.calls import ADA, agent_with
from stages import said

from pipeflow import EndFrame, FrameProcessor, LLMContextAggregatorPair, LLMContextFrame
from pipeflow.memory import Turn
from pipeflow.memory.geniffy import GeniffyStore, space_of
from pipeflow.testing import ScriptedLLM, chat


async def test_geniffy_is_told_who_said_what(stand_in):
    async with GeniffyStore() as store:
        await store.save(ADA, [Turn("caller", "Hi"), Turn("agent", "Hello")])
    sources = stand_in.spaces[space_of(ADA)].values()
    assert [said(each["messages"]) for each in sources] == [
        [("user", "Hi")],
        [("assistant", "Hello")],
    ]


async def test_what_the_application_added_to_a_space_is_recalled_as_a_note(stand_in):
    async with AsyncGeniffy(max_retries=0) as client:
        messages = [{"role": "user", "content": "Gold member"}]
        await client.space(space_of(ADA)).memories.add(messages=messages, said_at="2026-03-04")
        recalled = await GeniffyStore(client).recall(ADA, "")
    assert recalled == [Turn("note", "Gold member", datetime(2026, 3, 4, tzinfo=UTC))]


async def test_the_sdks_errors_come_out_as_themselves(stand_in):
    async with GeniffyStore(AsyncGeniffy("wrong", max_retries=0)) as store:
        with pytest.raises(AuthenticationError):
            await store.recall(ADA, "dog")


async def test_a_wrong_address_does_not_pass_for_forgetting(stand_in):
    client = AsyncGeniffy(base_url=f"{stand_in.url}/wrong", max_retries=0, space="any")
    async with GeniffyStore(client) as store:
        with pytest.raises(NotFoundError):
            await store.forget(ADA)


async def test_what_cannot_work_is_refused(stand_in):
    with pytest.raises(ValueError, match="no expiry"):
        GeniffyStore(retention=timedelta(days=1))
    with Geniffy() as blocking, pytest.raises(TypeError, match="an AsyncGeniffy"):
        GeniffyStore(blocking)
    async with AsyncGeniffy() as retrying:
        with pytest.raises(ValueError, match="max_retries=0"):
            GeniffyStore(retrying)


class OwnMemory(FrameProcessor):
    """Uses the SDK directly: it rebuilds the system message, and saves the context at the end."""

    def __init__(self, space):
        super().__init__()
        self.space, self.seen = space, None

    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        match frame:
            case LLMContextFrame(context):
                self.seen = context
                talk = [each for each in context.get_messages() if each["role"] != "system"]
                facts = await self.space.context(talk[-1]["content"])
                context.set_messages([{"role": "system", "content": facts}, *talk])
            case EndFrame() if self.seen:
                await self.space.memories.add(messages=self.seen.get_messages(), title="Call")
        await self.push_frame(frame, direction)


@pytest.mark.parametrize("ending", ["hang_up", "ended"])
async def test_a_processor_written_on_the_sdk_remembers_a_call_to_its_last_reply(stand_in, ending):
    async def script(caller):
        for line in ["Hi", "Book Oslo"]:
            await caller.say(line)
            await caller.listen()
        if ending == "ended":
            await caller.pipeline.queue_frames([EndFrame()])
            await caller.pipeline.wait()

    async with AsyncGeniffy(max_retries=0) as client:

        def agent(*replies):
            memory = OwnMemory(client.space("user_7"))
            return agent_with(memory, ScriptedLLM(replies), pair=LLMContextAggregatorPair())

        first = await chat(agent("Hello.", "Oslo is booked."), script)
        second = await chat(agent("Yes."), ["Oslo?"])
    assert first.end_reason == ending
    assert said(first.requests[1]) == [
        *[("system", "Nothing is stored."), ("user", "Hi")],
        *[("assistant", "Hello."), ("user", "Book Oslo")],
    ]
    assert second.requests[0][0]["content"] == "- Oslo is booked.\n- Book Oslo"

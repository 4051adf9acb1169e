import logging

import pytest
import trio
from stages import Probe, make_agent

from pipeflow import InputAudioRawFrame, ToolContext
from pipeflow.testing import ScriptedLLM, ToolCall, simulate_call


async def call_with(script, **read):
    async def ask(ctx: ToolContext):
        with transports[0].secret_keys() as keys:
            await ctx.say("Key in your PIN.")
            pins.append(await keys.read(**read))

    async def agent(transport):
        transports.append(transport)
        await make_agent(llm, tools=[ask], extra=[last])(transport)

    async def whole_script(caller):
        await caller.type("Hi")
        await caller.wait(0.5)
        await script(caller)

    transports, pins, last = [], [], Probe()
    llm = ScriptedLLM(lambda messages: "Thanks." if len(messages) > 1 else ToolCall("ask"))
    call = await simulate_call(agent, whole_script)
    return pins, call, last.seen


@pytest.mark.parametrize(
    ("keys", "length"),
    [("7319#", None), ("7319", 4), ("7319#", 4), ("731955#", 4), ("typed", None)],
)
async def test_the_digits_reach_only_the_code_that_asked(keys, length, caplog):
    async def script(caller):
        await caller.say("seven")
        await (caller.type("73 19") if keys == "typed" else caller.press(keys))
        await caller.wait(9)

    caplog.set_level(logging.DEBUG)
    pins, call, frames = await call_with(script, length=length)
    assert (pins, " ".join(call.heard)) == (["7319"], "Key in your PIN. Thanks.")
    assert [each["content"] for each in call.messages if each["role"] == "user"] == ["Hi"]
    assert "DTMF" not in repr(frames) and "7319" not in repr([frames, call, caplog.text])
    assert not any(any(each.audio) for each in frames if isinstance(each, InputAudioRawFrame))


@pytest.mark.parametrize(("waits", "ends_at"), [(3, 3.5), (30, 30.5)])
async def test_half_a_pin_is_none_after_a_hang_up_or_a_timeout(waits, ends_at):
    async def script(caller):
        with trio.move_on_after(waits):
            await caller.press("73")
            await trio.sleep_forever()

    pins, call, _ = await call_with(script)
    assert (pins, call.duration) == ([None], ends_at)


async def test_later_keys_and_speech_are_ordinary_again():
    async def script(caller):
        await caller.press("7319#")
        await caller.wait(9)
        await caller.press("1#")
        await caller.listen()
        await caller.say("Bye")
        await caller.listen()

    _, call, _ = await call_with(script)
    turns = [each["content"] for each in call.messages if each["role"] == "user"]
    assert turns == ["Hi", "[keypad: 1#]", "Bye"]

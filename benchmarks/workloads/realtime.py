"""OpenAI Realtime in real time: the caller speaks for a second, and a second's reply is played.

Pipecat leaves turn taking to the server. pipeflow is told when the caller speaks, so its VAD is
not counted.
"""

import time
from contextlib import AsyncExitStack
from typing import Any

import anyio

from benchmarks.workloads.harness import (
    Event,
    Flag,
    Relay,
    Workload,
    is_pipecat,
    lib,
    load,
    running,
)
from benchmarks.workloads.processes import address
from benchmarks.workloads.tools import aggregators

load(
    pipeflow=("services.openai.realtime", "transports.base"),
    pipecat=("services.openai.realtime.llm", "transports.base_output"),
)

RATE = 24_000
PIECE = bytes(range(240)) * 4  # 20 ms


class Output(lib.BaseOutputTransport):
    def __init__(self) -> None:
        theirs = {"audio_out_enabled": True, "audio_out_end_silence_secs": 0}
        super().__init__(lib.TransportParams(**theirs) if is_pipecat else RATE)
        self.unplayed, self.played = 2 * RATE, Event()

    async def write_audio(self, audio: bytes) -> None:
        self.unplayed -= len(audio)
        if self.unplayed <= 0:
            self.played.set()

    if is_pipecat:

        async def start(self, frame: Any) -> None:
            await super().start(frame)
            await self.set_transport_ready(frame)

        async def write_audio_frame(self, frame: Any) -> bool:
            await anyio.sleep(len(frame.audio) / (2 * RATE))  # its transports keep the pace
            await self.write_audio(frame.audio)
            return True


def stages(context: Any, output: Output) -> list[Any]:
    url = f"ws://{address('benchmarks.workloads.realtime_server')}/v1"
    user, assistant = aggregators(context)
    if is_pipecat:
        return [user, lib.OpenAIRealtimeLLMService(api_key="key", base_url=url), output, assistant]
    service = lib.OpenAIRealtimeService(api_key="key", base_url=url)
    return [service.listener(), user, service, output, assistant]


async def one_turn(first: Any, output: Output) -> None:
    began = anyio.current_time()
    if not is_pipecat:
        await first.push_frame(lib.UserStartedSpeakingFrame())
    for step in range(50):
        await anyio.sleep_until(began + step * 0.02)
        await first.push_frame(lib.InputAudioRawFrame(PIECE, RATE, 1))
    if not is_pipecat:
        await first.push_frame(lib.UserStoppedSpeakingFrame())
    await output.played.wait()


async def talking(calls: int) -> float:
    parties = [(lib.LLMContext(), Relay(), Output()) for _ in range(calls)]
    async with AsyncExitStack() as stack:
        for context, first, output in parties:
            send = await stack.enter_async_context(running([first, *stages(context, output)]))
            if is_pipecat:  # it takes up its context with a first response, which is empty
                await send([lib.LLMRunFrame(), Flag()])
        await anyio.sleep(0.1)  # to connect
        began = time.process_time()
        async with anyio.create_task_group() as group:
            for _, first, output in parties:
                group.start_soon(one_turn, first, output)
        seconds = time.process_time() - began
    for context, _, _ in parties:
        assert "Heard 1." in str(context.get_messages()), context.get_messages()
    return seconds / (2 * calls)


WORKLOADS = [Workload("OpenAI Realtime", "second of a call, {} calls", (1, 10), talking)]

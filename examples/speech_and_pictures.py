"""Describes each season aloud, and shows its picture at the moment its description begins.

python examples/speech_and_pictures.py    # needs a speaker; the pictures appear in the terminal
"""

import hashlib
from collections import deque

import trio

from pipeflow import (
    EndFrame,
    Frame,
    FrameDirection,
    FrameProcessor,
    GatedAggregator,
    ImageFrame,
    LLMContext,
    LLMContextFrame,
    LLMFullResponseAggregator,
    LLMFullResponseEndFrame,
    LLMFullResponseStartFrame,
    OutputImageRawFrame,
    ParallelPipeline,
    SentenceAggregator,
    TextFrame,
    TTSSpeakFrame,
    open_pipeline,
)

SEASONS = ("Spring", "Summer", "Autumn", "Winter")


class Announcer(FrameProcessor):
    """Says the season's name ahead of each response."""

    handles = (LLMFullResponseStartFrame,)

    def __init__(self) -> None:
        super().__init__()
        self._names = deque(SEASONS)

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        await self.push_frame(frame, direction)
        if isinstance(frame, LLMFullResponseStartFrame):
            await self.push_frame(TTSSpeakFrame(f"{self._names.popleft()}."))


class Painter(FrameProcessor):
    """Makes ten coloured pixels of a description. An image service would go in its place."""

    handles = (TextFrame,)

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        if isinstance(frame, TextFrame):
            pixels = hashlib.sha256(frame.text.encode()).digest()[:30]
            frame = OutputImageRawFrame(pixels, (10, 1), "RGB")
        await self.push_frame(frame, direction)


def slide_show(
    llm: FrameProcessor, tts: FrameProcessor, painter: FrameProcessor
) -> list[FrameProcessor]:
    return [
        llm,
        SentenceAggregator(),
        # In lock-step, no season goes in until both branches are done with the one before.
        ParallelPipeline([Announcer(), tts], [LLMFullResponseAggregator(), painter]),
        # Speech waits here for its picture, which then goes first.
        GatedAggregator(
            gate_open_fn=(ImageFrame, LLMFullResponseEndFrame),
            gate_close_fn=LLMFullResponseStartFrame,
        ),
    ]


def requests() -> list[Frame]:
    prompts = (f"Describe {season} in one short sentence." for season in SEASONS)
    return [LLMContextFrame(LLMContext([{"role": "user", "content": each}])) for each in prompts]


async def main() -> None:
    from pipeflow.services.local import LocalLLMService, PiperTTSService
    from pipeflow.transports.microphone import MicrophoneTransport

    stages = slide_show(LocalLLMService(), PiperTTSService(), Painter())
    async with open_pipeline([*stages, MicrophoneTransport().output()]) as pipeline:
        shown = pipeline.output()  # the output lets each frame go when playback reaches it
        await pipeline.queue_frames([*requests(), EndFrame()])
        async for frame in shown:
            if isinstance(frame, ImageFrame):
                colours = zip(*(frame.image[channel::3] for channel in range(3)), strict=True)
                print("".join(f"\x1b[48;2;{r};{g};{b}m    " for r, g, b in colours) + "\x1b[0m")


if __name__ == "__main__":
    trio.run(main)

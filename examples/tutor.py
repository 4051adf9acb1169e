"""A maths tutor in the browser. Send it a photo of your work, and ask about it.

    OPENAI_API_KEY=... pipeflow serve examples.tutor:agent

Speech runs on local models. The LLM is hosted, since the local one can't see.
"""

import numpy as np

from pipeflow import (
    LLMContext,
    LLMContextAggregatorPair,
    OutputImageRawFrame,
    ToolContext,
    ToolError,
    TTSSpeakFrame,
    open_pipeline,
)
from pipeflow.services.local import PiperTTSService, WhisperSTTService
from pipeflow.services.openai import OpenAILLMService
from pipeflow.transports.base import Transport

INSTRUCTIONS = (
    "You are a patient maths tutor, and your words are spoken aloud. When the student shows you "
    "their work, find the first mistake and give a hint, not the answer. Use two short sentences "
    "at most, with no symbols. Draw a fraction when seeing it would help."
)
GREETING = "Hello! Send me a picture of your work, and tell me where you are stuck."

WIDTH, HEIGHT, GAP, MOST_PARTS = 480, 96, 4, 24
SHADED, UNSHADED = (15, 118, 110), (217, 222, 220)


async def draw_fraction(numerator: int, denominator: int, ctx: ToolContext[object]) -> str:
    """Show the student a bar of equal parts, with some of them shaded.

    Args:
        numerator: How many parts are shaded.
        denominator: How many parts there are.
    """
    if not (0 <= numerator <= denominator and 1 <= denominator <= MOST_PARTS):
        raise ToolError(f"A bar has 1 to {MOST_PARTS} parts, and no more shaded than it has.")
    part = WIDTH // denominator
    pixels = np.full((HEIGHT, part * denominator + GAP, 3), 255, np.uint8)
    for index in range(denominator):
        colour = SHADED if index < numerator else UNSHADED
        pixels[GAP:-GAP, index * part + GAP : (index + 1) * part] = colour
    picture = OutputImageRawFrame(pixels.tobytes(), (pixels.shape[1], HEIGHT), "RGB")
    await ctx.pipeline.queue_frame(picture)
    return "The bar is on the student's screen."


async def agent(transport: Transport) -> None:
    context = LLMContext([{"role": "system", "content": INSTRUCTIONS}], tools=[draw_fraction])
    turns = LLMContextAggregatorPair(context)  # stores pictures too, and keeps the last three
    stt, llm, tts = WhisperSTTService(), OpenAILLMService(), PiperTTSService()
    stages = [transport.input(), stt, turns.user, llm, tts, transport.output(), turns.assistant]
    async with open_pipeline(stages) as pipeline:
        await pipeline.queue_frame(TTSSpeakFrame(GREETING))
        await pipeline.wait()

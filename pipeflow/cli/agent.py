"""The agent behind `pipeflow talk`: local models, with the conversation printed as it goes."""

import sys

from pipeflow import (
    BaseObserver,
    FramePushed,
    LLMContext,
    LLMContextAggregatorPair,
    MetricsFrame,
    Pipeline,
    PipelineParams,
    open_pipeline,
)
from pipeflow.services.local import LocalLLMService, PiperTTSService, WhisperSTTService
from pipeflow.transports.base import Transport

INSTRUCTIONS = "You are a helpful voice assistant. Answer in one short sentence."


class Printer(BaseObserver):
    """Prints each message, and after each reply the time that each stage took to begin it."""

    handles = (MetricsFrame,)

    def __init__(self) -> None:
        self.heard_speech = self.had_trouble = False
        self._times: dict[str, float] = {}

    def on_push_frame(self, pushed: FramePushed) -> None:
        assert isinstance(pushed.frame, MetricsFrame)
        if pushed.frame.stage == "stt":  # a new turn
            self._times.clear()
        self._times.setdefault(pushed.frame.stage, pushed.frame.value)

    def user(self, text: str) -> None:
        self.heard_speech = True
        _print_line(f"user: {text}")

    def assistant(self, text: str, interrupted: bool) -> None:
        _print_line(f"assistant: {text}{' [interrupted]' if interrupted else ''}")
        _print_line("time: " + ", ".join(f"{n} {took:.2f} s" for n, took in self._times.items()))

    def trouble(self, _: object) -> None:
        self.had_trouble = True


def _print_line(text: str) -> None:
    # A model's line breaks and escape codes must not pass for our own.
    printable = "".join(each if each.isprintable() else " " for each in text)
    print(" ".join(printable.split()), flush=True)


async def agent(transport: Transport, printer: Printer, ready: str = "") -> None:
    turns = LLMContextAggregatorPair(LLMContext([{"role": "system", "content": INSTRUCTIONS}]))
    turns.user.add_event_handler("on_user_message", printer.user)
    turns.assistant.add_event_handler("on_assistant_message", printer.assistant)
    stt, llm = WhisperSTTService(name="stt"), LocalLLMService(name="llm")
    tts = PiperTTSService(name="tts")
    pipeline = Pipeline(
        [transport.input(), stt, turns.user, llm, tts, transport.output(), turns.assistant]
    )
    pipeline.add_event_handler("on_error", printer.trouble)
    params = PipelineParams(enable_metrics=True)
    async with open_pipeline(pipeline, observers=[printer], params=params):
        if ready:
            print(ready, file=sys.stderr)
        await pipeline.wait()

"""Runs a language model, and reuses its state for prompts that begin alike."""

import weakref
from collections.abc import Callable
from pathlib import Path
from threading import Event, Lock
from typing import Any

import attrs
import ctranslate2
from tokenizers import Tokenizer

from pipeflow.services.local.models.worker import CORES_PER_JOB

# Two, so that neither a long reply nor reading ahead keeps the next reply from starting.
LANES = 2
_WORTH_CACHING = 96
_MAX_CACHED_TOKENS = 2048  # A token takes about 0.25 MB in a model of 360M parameters.


@attrs.define
class _Engine:
    generator: ctranslate2.Generator
    prefixes: list[list[int]] = attrs.Factory(list)

    def longest_prefix(self, prompt: list[int]) -> list[int]:
        matches = (each for each in self.prefixes if prompt[:-1][: len(each)] == each)
        return max(matches, key=len, default=[])


@attrs.define
class Decoder:
    """Blocking and thread-safe.

    ctranslate2 can keep its state after a "static prompt". It can't extend such a state, so a
    longer prefix is computed from the start; and it never forgets one, so a full cache is
    emptied by opening the model again.
    """

    _folder: Path
    _tokenizer: Tokenizer = attrs.field(repr=False)
    _end_ids: list[int]
    _engine: _Engine = attrs.field(init=False, repr=False)
    _caching: Lock = attrs.field(factory=Lock, init=False)

    def __attrs_post_init__(self) -> None:
        self._engine = self._open()

    def generate(
        self,
        prompt: list[int],
        max_tokens: int,
        temperature: float,
        on_token: Callable[[int], bool],
    ) -> None:
        """Call `on_token` with each new token until it returns True."""
        released = Event()

        def watched_callback() -> Callable[[Any], bool]:
            def callback(step: Any) -> bool:
                return on_token(step.token_id)

            weakref.finalize(callback, released.set)
            return callback

        engine = self._engine
        self._run(
            engine,
            engine.longest_prefix(prompt),
            prompt,
            max_length=max_tokens,
            sampling_topk=50 if temperature else 1,
            sampling_temperature=temperature or 1,
            callback=watched_callback(),
        )
        # ctranslate2's thread takes the GIL to drop the callback after the call has returned.
        # If the interpreter is exiting by then, the process aborts.
        released.wait()

    def cache(self, prompt: list[int], length: int) -> None:
        """Keep the state after `length` tokens, unless that saves little or the cache is busy."""
        if not self._caching.acquire(blocking=False):
            return
        try:
            engine = self._engine
            prefix = prompt[:-1][:length]  # There must be something after a static prompt.
            if len(prefix) - len(engine.longest_prefix(prompt)) < _WORTH_CACHING:
                return
            if len(prefix) + sum(map(len, engine.prefixes)) > _MAX_CACHED_TOKENS:
                engine = self._open()
            self._run(engine, prefix, prompt[: len(prefix) + 1], max_length=1)
            engine.prefixes.append(prefix)
            self._engine = engine
        finally:
            self._caching.release()

    def _open(self) -> _Engine:
        return _Engine(
            ctranslate2.Generator(
                str(self._folder), inter_threads=LANES, intra_threads=CORES_PER_JOB
            )
        )

    def _run(self, engine: _Engine, prefix: list[int], prompt: list[int], **options: Any) -> None:
        tokens = [self._tokenizer.id_to_token(each) for each in prompt]
        engine.generator.generate_batch(
            [tokens[len(prefix) :]],
            static_prompt=tokens[: len(prefix)],
            include_prompt_in_result=False,  # Reads the prompt in one step.
            end_token=self._end_ids,
            **options,
        )

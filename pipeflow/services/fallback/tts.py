"""Fallback across voices."""

from collections.abc import Hashable, Iterable
from contextlib import aclosing
from functools import partial
from typing import Any

from pipeflow.audio.convert import AudioConverter
from pipeflow.services.fallback.base import Fallback
from pipeflow.services.requests import Results
from pipeflow.services.tts import TTSService
from pipeflow.services.tts.speech import Sound


class FallbackTTSService(Fallback[TTSService], TTSService):
    """Each service is asked for a sentence at a time, since not all can take a stream."""

    kind = TTSService

    def __init__(self, services: Iterable[TTSService], **options: Any) -> None:
        super().__init__(services, **options)
        self.sample_rate = options.get("sample_rate", self.services[0].sample_rate)

    def synthesize(self, text: str) -> Results[Sound]:
        return self._first_that_works(partial(self._converted, text))

    def _identity(self) -> Hashable:
        return (self._ready() or self.services)[0]._identity()

    def _let_go(self) -> None:
        for service in self.services:
            service._let_go()

    async def _converted(self, text: str, service: TTSService) -> Results[Sound]:
        converter = AudioConverter(self.sample_rate)
        async with aclosing(service.synthesize(text)) as results:
            async for result in results:
                if isinstance(result, bytes):
                    result = converter.convert(result, service.sample_rate, 1)
                yield result
        yield converter.flush()

"""Cartesia's streaming text to speech."""

from collections.abc import Iterator
from typing import Any

from attrs import define, frozen

from pipeflow.services.requests import ServiceError
from pipeflow.services.tts.speech import Sound, WordTiming
from pipeflow.services.wire.endpoint import API, Endpoint
from pipeflow.services.wire.messages import Json, malformed, merged, read_as
from pipeflow.services.wire.socket import Socket
from pipeflow.services.wire.voices import Recital, SocketTTSService, audio_in

CARTESIA = API(
    name="cartesia",
    base_url="https://api.cartesia.ai",
    key_variables={"cartesia.ai": ("CARTESIA_API_KEY",)},
    headers={"Cartesia-Version": "2026-08-14"},
)
# The longest that Cartesia may gather single words before it speaks. Sentences need no wait.
WORD_BUFFER_MS = 500


@frozen
class _Timestamps:
    words: list[str]
    end: list[float]


@define
class _Context(Recital):
    id: str
    # Every message of a context has to repeat the same settings.
    settings: Json

    def say(self, text: str) -> Iterator[Json]:
        yield self.settings | {"context_id": self.id, "transcript": text, "continue": True}

    def end(self) -> Iterator[Json]:
        yield self.settings | {"context_id": self.id, "transcript": "", "continue": False}

    def cancel(self) -> Iterator[Json]:
        yield {"context_id": self.id, "cancel": True}

    def read(self, message: Json) -> Iterator[Sound]:
        kind = message.get("type")
        if kind == "chunk":
            yield audio_in(message.get("data"))
        elif kind == "timestamps" and (timed := message.get("word_timestamps")):
            stamps = read_as(_Timestamps, timed)
            if len(stamps.words) != len(stamps.end):
                raise malformed()
            yield from map(WordTiming, stamps.words, stamps.end)
        self.is_over = kind == "done"


class CartesiaTTSService(SocketTTSService):
    """`extra` is laid over each request, for `generation_config` and the like."""

    api = CARTESIA
    id_key = "context_id"

    def __init__(self, voice: str, *, model: str = "sonic-3.6", **options: Any) -> None:
        super().__init__(model, voice=voice, **options)

    def socket(self) -> Socket:
        return Socket(self.endpoint, "/tts/websocket")

    def recital(self, id: str) -> Recital:
        audio = {"container": "raw", "encoding": "pcm_s16le", "sample_rate": self.sample_rate}
        settings = {
            "model_id": self.model,
            "voice": {"id": self.voice},
            "output_format": audio,
            "add_timestamps": True,
            "max_buffer_delay_ms": WORD_BUFFER_MS if self.by_word else 0,
        }
        return _Context(id, merged(settings, {"language": self.language_code} | self.extra))

    @staticmethod
    def trouble_in(message: Json, endpoint: Endpoint) -> ServiceError | None:
        if message.get("type") != "error":
            return None
        problem = ": ".join(str(message[key]) for key in ("title", "message") if message.get(key))
        return endpoint.refusal(read_as(int, message.get("status_code") or 500), problem)

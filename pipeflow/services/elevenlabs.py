"""ElevenLabs' streaming text to speech."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from attrs import define, field, frozen

from pipeflow.services.requests import ServiceError
from pipeflow.services.tts.speech import Sound, WordTiming
from pipeflow.services.tts.streaming import with_space_after
from pipeflow.services.wire.endpoint import API, Endpoint
from pipeflow.services.wire.messages import Json, malformed, merged, read_as
from pipeflow.services.wire.socket import KeepAlive, Socket
from pipeflow.services.wire.voices import Recital, SocketTTSService, audio_in
from pipeflow.text.words import split_words

ELEVENLABS = API(
    name="elevenlabs",
    base_url="https://api.elevenlabs.io/v1",
    key_variables={"elevenlabs.io": ("ELEVENLABS_API_KEY",)},
    key_header="xi-api-key",
    key_prefix="",
    bad_key_marker="invalid_api_key",
)
# ElevenLabs closes a socket that has been sent nothing for 20 s.
KEEP_ALIVE = KeepAlive({"text": ""}, every=10.0)
# The characters it gathers from single words before each stretch of speech. 50 is its least.
WORD_BUFFERING = {"generation_config": {"chunk_length_schedule": [50, 120, 160, 250]}}


@frozen
class _Alignment:
    chars: list[str]
    charStartTimesMs: list[float]
    charDurationsMs: list[float]


@define
class _Context(Recital):
    id: str
    sample_rate: int
    # Only a context's first message may have settings.
    settings: Json | None
    _is_closed: bool = False
    _audio_bytes: int = 0
    # The characters of a word that may go on in the next message, each with the second it ends.
    _unfinished: list[tuple[str, float]] = field(factory=list)

    def say(self, text: str) -> Iterator[Json]:
        if self.settings is not None:
            yield self.settings | {"context_id": self.id, "text": " "}
            self.settings = None
        yield {"context_id": self.id, "text": with_space_after(text)}  # as ElevenLabs asks

    def end(self) -> Iterator[Json]:
        yield {"context_id": self.id, "flush": True}
        yield from self.cancel()

    def cancel(self) -> Iterator[Json]:
        if not self._is_closed:
            self._is_closed = True
            yield {"context_id": self.id, "close_context": True}

    def read(self, message: Json) -> Iterator[Sound]:
        audio = audio_in(message.get("audio") or "")
        if message.get("alignment"):
            self._note(read_as(_Alignment, message["alignment"]))
        self.is_over = bool(message.get("isFinal"))
        yield from self._finished_words()
        if audio:
            self._audio_bytes += len(audio)
            yield audio

    def _note(self, alignment: _Alignment) -> None:
        """Its times count from the start of its own message's audio."""
        offset = self._audio_bytes / 2 / self.sample_rate
        times = alignment.charStartTimesMs, alignment.charDurationsMs
        if any(len(each) != len(alignment.chars) for each in times):
            raise malformed()
        for characters, start, duration in zip(alignment.chars, *times, strict=True):
            self._unfinished += [(each, offset + (start + duration) / 1000) for each in characters]

    def _finished_words(self) -> Iterator[WordTiming]:
        text, done = "".join(character for character, _ in self._unfinished), 0
        words = split_words(text)
        for word in words if self.is_over or text[-1:].isspace() else words[:-1]:
            timed = self._unfinished[done : (done := done + len(word))]
            # The pause after a word is timed as its punctuation.
            if ends := [end for character, end in timed if character.isalnum()]:
                yield WordTiming(word.strip(), ends[-1])
        del self._unfinished[:done]


class ElevenLabsTTSService(SocketTTSService):
    """In `extra`, a dict or list (`voice_settings`) opens each utterance. The rest is the query."""

    api = ELEVENLABS
    id_key = "contextId"

    def __init__(self, voice: str, *, model: str = "eleven_flash_v2_5", **options: Any) -> None:
        super().__init__(model, voice=voice, **options)

    def socket(self) -> Socket:
        params = {
            "model_id": self.model,
            "output_format": f"pcm_{self.sample_rate}",
            "language_code": self.language_code,
            "auto_mode": not self.by_word,  # it speaks each message at once, however short
            "sync_alignment": True,
        }
        path = f"/text-to-speech/{quote(self.voice, safe='')}/multi-stream-input"
        return Socket(self.endpoint, path, params | self._extra(nested=False), KEEP_ALIVE)

    def recital(self, id: str) -> Recital:
        settings = merged(WORD_BUFFERING if self.by_word else {}, self._extra(nested=True))
        return _Context(id, self.sample_rate, settings)

    def _extra(self, *, nested: bool) -> Json:
        """A None goes with both kinds, since it may take out either."""
        return {
            name: each
            for name, each in self.extra.items()
            if each is None or isinstance(each, dict | list) == nested
        }

    @staticmethod
    def trouble_in(message: Json, endpoint: Endpoint) -> ServiceError | None:
        if not (kind := message.get("error")):
            return None
        if kind == ELEVENLABS.bad_key_marker:
            return endpoint.refusal(401)
        return endpoint.error(f"reported {kind}: {message.get('message')}", transient=True)

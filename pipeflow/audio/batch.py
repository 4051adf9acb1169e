"""Voice detection for all of a process's calls together, which costs far less than each alone."""

import math
from collections.abc import Callable, Hashable, Iterable

import trio

from pipeflow.audio.pcm import SAMPLE_WIDTH
from pipeflow.audio.vad import VAD, WINDOW_MS, detect

# The least time between two runs, in which the next one's audio gathers.
INTERVAL = 0.008
# One stream's share of a run, so that a burst from one caller holds up no other.
MOST_WINDOWS = 3
MOST_SECONDS_WAITING = 30
# Windows in a delivered piece. Nobody is waiting for silence, and a change is delivered at once.
SPEECH_WINDOWS, QUIET_WINDOWS = 2, 4


class BatchedStream:
    """One caller's mono audio. `deliver` gets it in order, each piece with its speaking changes."""

    def __init__(
        self,
        deliver: Callable[[bytes, int, list[bool]], None],
        fail: Callable[[Exception], None],
    ) -> None:
        self.deliver, self.fail = deliver, fail
        self.vad: VAD | None = None
        self.sample_rate = self._window_size = 0
        self._waiting, self._judged = bytearray(), b""
        self._batch: _Batch | None = None

    def start(self, vad: VAD | None) -> None:
        """Until now audio has only been kept."""
        self.vad, self._batch = vad, _shared_batch()
        self._batch.add(self)

    def add(self, audio: bytes, sample_rate: int) -> None:
        if sample_rate != self.sample_rate:
            self.flush()
            self._waiting.clear()
            self.sample_rate = sample_rate
            self._window_size = SAMPLE_WIDTH * (sample_rate * WINDOW_MS // 1000)
        waiting = self._waiting
        waiting += audio
        if self._batch is None:
            del waiting[: -SAMPLE_WIDTH * MOST_SECONDS_WAITING * sample_rate]
        elif len(waiting) >= self._window_size:
            self._batch.add(self)

    @property
    def has_window(self) -> bool:
        return 0 < self._window_size <= len(self._waiting)

    def take(self) -> bytes:
        size = min(len(self._waiting) // self._window_size, MOST_WINDOWS) * self._window_size
        audio = bytes(self._waiting[:size] if size else self._waiting)
        del self._waiting[: len(audio)]
        return audio

    def flush(self) -> None:
        """Deliver all that is waiting, now, if it has started."""
        while self._waiting and self._batch:
            _run([self])
        self._deliver_judged([])

    def take_verdict(self, audio: bytes, changes: list[bool]) -> None:
        self._judged += audio
        windows = SPEECH_WINDOWS if self.vad and self.vad.speaking else QUIET_WINDOWS
        if changes or len(self._judged) >= windows * self._window_size:
            self._deliver_judged(changes)

    def _deliver_judged(self, changes: list[bool]) -> None:
        audio, self._judged = self._judged, b""
        if audio and self._batch:
            self.deliver(audio, self.sample_rate, changes)

    def stop(self) -> None:
        self._waiting.clear()
        self._batch = None


class _Batch:
    def __init__(self) -> None:
        self._due: dict[BatchedStream, None] = {}
        self._has_work = trio.Event()

    def add(self, stream: BatchedStream) -> None:
        if not self._due:
            self._has_work.set()
        self._due[stream] = None

    async def run(self) -> None:
        next_run = -math.inf
        while True:
            await self._has_work.wait()
            if trio.current_time() < next_run:  # seldom, so a quiet process isn't woken twice
                await trio.sleep_until(next_run)
            self._has_work = trio.Event()
            next_run = trio.current_time() + INTERVAL
            self._run_due()

    def _run_due(self) -> None:
        streams, self._due = self._due, {}
        _run(each for each in streams if each.has_window)
        for stream in streams:
            if stream.has_window:
                self.add(stream)


def _run(streams: Iterable[BatchedStream]) -> None:
    groups: dict[Hashable, list[tuple[BatchedStream, VAD, bytes]]] = {}
    for stream in streams:
        if vad := stream.vad:
            key = (vad.batch_key, stream.sample_rate)
            groups.setdefault(key, []).append((stream, vad, stream.take()))
        else:
            stream.deliver(stream.take(), stream.sample_rate, [])
    for group in groups.values():
        rate = group[0][0].sample_rate
        try:
            changes = detect([(vad, audio) for _, vad, audio in group], rate, 1)
        except Exception as error:
            for stream, _, _ in group:
                stream.fail(error)
            continue
        for (stream, _, audio), own in zip(group, changes, strict=True):
            stream.take_verdict(audio, own)


_batches = trio.lowlevel.RunVar[_Batch | None]("pipeflow_vad_batch", None)


def _shared_batch() -> _Batch:
    if (batch := _batches.get()) is None:
        _batches.set(batch := _Batch())
        trio.lowlevel.spawn_system_task(batch.run)
    return batch

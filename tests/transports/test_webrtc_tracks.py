import asyncio
from unittest.mock import Mock

import numpy as np
import pytest

av = pytest.importorskip("av")

from pipeflow.transports.webrtc import tracks  # noqa: E402


def test_a_long_silence_is_not_encoded_again_and_speech_resumes_cleanly(monkeypatch):
    monkeypatch.setattr(tracks, "PACKET_SECONDS", 0)  # no pacing
    tone = (8000 * np.sin(np.arange(10 * tracks.PACKET_SAMPLES) * 0.1)).astype("<i2").tobytes()
    voice, decoder = tracks.Voice(), av.CodecContext.create("libopus", "r")
    voice._opus = encoder = Mock(wraps=voice._opus)
    decoder.format, decoder.layout, decoder.sample_rate = "s16", "mono", 48000
    times = []

    async def hear(packets):
        samples = []
        for _ in range(packets):
            times.append((packet := await voice.recv()).pts)
            samples += [each.to_ndarray()[0] for each in decoder.decode(av.Packet(bytes(packet)))]
        return np.concatenate(samples).astype(float)

    async def speak_twice():
        voice.play(tone)
        first, _, silence = await hear(10), await hear(10), await hear(200)
        voice.play(tone)
        return first, silence, await hear(10)

    first, silence, second = asyncio.run(speak_twice())
    assert np.abs(silence).max() < 10
    assert np.corrcoef(first, second)[0, 1] > 0.98
    assert second.std() == pytest.approx(first.std(), rel=0.05)
    assert times == [number * tracks.PACKET_SAMPLES for number in range(230)]
    assert encoder.encode.call_count == 20 + tracks.SETTLING_PACKETS

"""Lets the caller through, and mutes the bot's echo and distant voices. No I/O and no clock.

Audio is judged in windows. A *sound* is a run of windows that stand out from all that is expected:
the line's noise, distant voices, and what the canceller leaves of an echo.

    between sounds    audio passes; where echo or distant voices are expected, it is muted
    a sound begins    it passes at once, unless it may be echo, or is much softer than the caller
    in doubt          audio is held back until that is known, and then passed or muted

So a line with neither gets its audio back unchanged. Lengths are numbers of windows, of 32 ms.
"""

from collections import deque
from collections.abc import Iterable

import numpy as np
from attrs import define

from pipeflow.audio.canceller import EchoCanceller
from pipeflow.audio.echo import Played
from pipeflow.audio.levels import SOFT, Levels, closeness
from pipeflow.audio.pcm import SAMPLE_WIDTH, Samples, power_of, to_pcm, to_samples
from pipeflow.audio.vad import WINDOW_MS

# A sound is over after this much quiet. One shorter than SHORTEST is no word.
HANGOVER, SHORTEST = 6, 3
# Muting runs this far behind, so that the faint start of a word can still be let through.
LEAD_IN = 3
# How much louder than the echo that may be left a window must be.
ABOVE_ECHO = 3.0
# The likeness that proves a first echo, and one that is known to exist.
NEW_ECHO, KNOWN_ECHO = 6.5, 5.5
# At each of these lengths, a sound with less likeness than this is no echo.
NO_ECHO = {4: 4.4, 6: 4.9, 8: NEW_ECHO}
MOST_COMPARED, COMPARE_EVERY = 12, 4
# For this much of the bot's first speech, even the faintest sound is compared with it.
ALERT = 150
# A line that stayed quiet for this long, while the bot spoke to the end, has no echo to come.
PROVES_CLEAN = 48
# At each of these lengths, a soft sound with more closeness than this is the caller.
CLOSE = {10: 8.0, 16: 7.0, 25: 6.3}
LONG_ENOUGH, LONGEST_DOUBT = max(CLOSE), 60
# So is one that has this much quiet after it: a television would have gone on.
LONE_WORD = 20
# Of LONG_ENOUGH, how much is speech when there was no pause.
UNBROKEN = 19

_SECONDS = WINDOW_MS / 1000


@define
class _Window:
    raw: bytes
    audio: bytes  # without the echo
    power: float
    echo: float = 0.0  # the power that may be left of it


class Gate:
    """For one stream of 16-bit PCM in one format. With no `played`, there can be no echo."""

    def __init__(self, sample_rate: int, num_channels: int, played: Played | None) -> None:
        self._rate, self._channels, self._played = sample_rate, num_channels, played
        self._size = SAMPLE_WIDTH * num_channels * (sample_rate * WINDOW_MS // 1000)
        self._levels = Levels()
        self._canceller: EchoCanceller | None = None
        # Less than a window, and how much of it has been passed on already.
        self._rest, self._ahead = b"", 0
        self._recent: deque[_Window] = deque(maxlen=MOST_COMPARED)
        self._held: list[_Window] = []
        self._quiet = self._soft_for = self._soft_speech = 0
        self._is_alert, self._alert_left = False, ALERT
        self._forget_sound()

    def _forget_sound(self) -> None:
        self._length = self._loud = self._compared_at = 0
        self._peak = 0.0
        self._is_open = self._may_be_echo = self._is_on_clean_line = self._was_speech = False

    @property
    def has_sound(self) -> bool:
        return self._is_open

    def feed(self, audio: bytes, now: float, is_speech: bool = False) -> bytes:
        """`audio` ended `now`. `is_speech` is what voice detection says of the audio so far."""
        audio, size, passed = self._rest + audio, self._size, b""
        for end in range(size, len(audio) + 1, size):
            ended = now - (len(audio) - end) / size * _SECONDS
            passed += self._take(audio[end - size : end], ended, is_speech)
        self._rest = audio[len(audio) - len(audio) % size :]
        if self._rest and not (self._held or self._canceller):
            return self._not_yet_passed(passed + self._rest, len(self._rest))
        return self._not_yet_passed(passed, 0) if self._ahead else passed

    def flush(self) -> bytes:
        """No more audio is coming for now. What is in doubt is the caller's."""
        is_muted = not self._length and any(map(self._is_masked, self._held))
        passed = self._release() + self._rest
        return self._not_yet_passed(bytes(len(passed)) if is_muted else passed, len(self._rest))

    def _not_yet_passed(self, audio: bytes, ahead: int) -> bytes:
        skipped = self._ahead
        self._ahead = max(skipped - len(audio), 0) + ahead
        return audio[skipped:]

    def _take(self, raw: bytes, now: float, is_speech: bool) -> bytes:
        window = _Window(raw, raw, power_of(self._mono(raw)))
        if self._canceller:
            self._cancel(self._canceller, window)
            if not self._canceller.is_needed:
                self._canceller = None
        self._recent.append(window)
        self._levels.note(window.power)
        self._follow_speech(window, is_speech)
        self._is_alert = self._alert_left > 0 and not self._canceller and self._can_echo(now)
        self._alert_left -= self._is_alert
        stands_out = self._stands_out(window)
        if not (stands_out or self._length or self._held or self._is_masked(window)):
            self._quiet += 1
            return raw if window.audio is raw else window.audio
        self._held.append(window)
        if stands_out or self._length:
            self._follow_sound(window, stands_out, now)
        else:
            self._quiet += 1
        if self._is_open:
            passed = self._release()
            is_noise = self._length > LONGEST_DOUBT + LONG_ENOUGH and not self._was_speech
            if self._quiet >= HANGOVER or is_noise:
                self._end_sound()
            return passed
        return b"" if self._length else self._mute_expected()

    def _stands_out(self, window: _Window) -> bool:
        threshold = self._levels.threshold(is_alert=self._is_alert and not self._is_open)
        return window.power > threshold + ABOVE_ECHO * window.echo

    def _is_masked(self, window: _Window) -> bool:
        return window.echo > 1 or self._levels.background > 0

    def _release(self) -> bytes:
        held, self._held = self._held, []
        return b"".join([each.audio for each in held])

    def _mute_expected(self) -> bytes:
        held = self._held
        count = max(len(held) - LEAD_IN, 0) if any(map(self._is_masked, held)) else len(held)
        old, self._held = held[:count], held[count:]
        return b"".join(bytes(self._size) if self._is_masked(w) else w.audio for w in old)

    def _follow_sound(self, window: _Window, stands_out: bool, now: float) -> None:
        if not self._length:
            self._is_on_clean_line = self._has_proved_clean(now)
            self._may_be_echo = self._can_echo(now)
        self._length += 1
        self._quiet = 0 if stands_out else self._quiet + 1
        if stands_out:
            self._loud += 1
            earlier = self._recent[-2].power if len(self._recent) > 1 else 0
            self._peak = max(self._peak, min(window.power, earlier))  # so not a click's
        if self._is_due_to_compare() and self._can_echo(now):
            self._look_for_echo(now)
        if self._length and not self._is_open:
            self._judge(now)

    def _follow_speech(self, window: _Window, is_speech: bool) -> None:
        """Soft, distant speech that goes straight on from the caller's was there all along."""
        levels = self._levels
        self._was_speech |= is_speech and self._is_open
        loudest = max(levels.caller, self._peak if self._was_speech else 0)
        if window.power >= loudest * SOFT:
            self._soft_for = self._soft_speech = 0
            return
        self._soft_for += 1
        self._soft_speech += is_speech
        is_unbroken = self._soft_for == LONG_ENOUGH and self._soft_speech >= UNBROKEN
        if is_unbroken and self._closeness(self._recent) < CLOSE[LONG_ENOUGH]:
            levels.note_caller(loudest)
            levels.note_background(max(each.power for each in self._recent))

    def _end_sound(self) -> None:
        if self._was_speech:
            self._levels.note_caller(self._peak)
        self._forget_sound()

    def _judge(self, now: float) -> None:
        """Open for the caller, forget a sound that is not theirs, or stay in doubt."""
        levels, played, is_over = self._levels, self._played, self._quiet >= HANGOVER
        if self._loud < SHORTEST and (is_over or any(map(self._is_masked, self._held))):
            if is_over:
                self._forget_sound()
            return
        if self._may_be_echo and not is_over and self._can_echo(now):
            return
        is_over_bot = played is not None and now < played.until + played.latency
        if levels.is_soft(self._peak) and (levels.background or is_over_bot):
            self._judge_soft_sound()
        else:
            self._is_open = True

    def _judge_soft_sound(self) -> None:
        levels, quiet, loud = self._levels, self._quiet, self._loud
        is_last_chance = loud >= LONG_ENOUGH or self._length >= LONGEST_DOUBT
        if quiet == LONE_WORD:
            self._is_open = True
        elif is_last_chance or quiet == HANGOVER or (not quiet and loud in CLOSE):
            needed = CLOSE[LONG_ENOUGH if quiet or is_last_chance else loud]
            self._is_open = self._closeness(self._held) > needed
            if not self._is_open and (is_last_chance or (quiet and levels.background)):
                levels.note_background(self._peak)
                self._forget_sound()

    def _closeness(self, windows: Iterable[_Window]) -> float:
        return closeness(self._mono(b"".join(each.audio for each in windows)), self._rate)

    def _has_proved_clean(self, now: float) -> bool:
        played = self._played
        if played is None or self._canceller or self._quiet < PROVES_CLEAN:
            return False
        heard_for = played.until - played.since - played.latency
        return now > played.until + played.latency and heard_for > PROVES_CLEAN * _SECONDS

    def _can_echo(self, now: float) -> bool:
        played = self._played
        return bool(played and now < played.until + played.reach and not self._is_on_clean_line)

    def _is_due_to_compare(self) -> bool:
        if self._may_be_echo and self._length in NO_ECHO:
            return True
        return not self._quiet and self._length >= self._compared_at + COMPARE_EVERY

    def _look_for_echo(self, now: float) -> None:
        assert self._played is not None
        self._compared_at, rate = self._length, self._rate
        windows = list(self._recent)[-self._length - 1 :]
        left = self._mono(b"".join(each.audio for each in windows))
        match = self._played.match(left, rate, now)
        if match.likeness < (KNOWN_ECHO if self._canceller else NEW_ECHO):
            self._may_be_echo &= match.likeness >= NO_ECHO.get(self._length, NEW_ECHO)
            return
        if self._canceller:  # its own mistakes resemble what was played too, at the old delay
            whole = self._played.match(self._mono(b"".join(w.raw for w in windows)), rate, now)
            if whole.likeness < KNOWN_ECHO:
                self._may_be_echo &= self._length < max(NO_ECHO)
                return
            match = whole._replace(gain=min(whole.gain, 4 * match.gain))
        else:
            self._canceller = EchoCanceller(self._played, rate, len(left) // len(windows))
        self._canceller.align(match)
        for each in windows:
            self._cancel(self._canceller, each)
        self._loud = sum(map(self._stands_out, windows))
        if self._loud < SHORTEST and not self._was_speech:
            self._forget_sound()
        self._may_be_echo &= self._length < max(NO_ECHO)

    def _cancel(self, canceller: EchoCanceller, window: _Window) -> None:
        heard = self._mono(window.raw)
        rest, window.echo = canceller.cancel(heard)
        window.power = power_of(rest)
        window.audio = window.raw if rest is heard else to_pcm(rest.repeat(self._channels))

    def _mono(self, audio: bytes) -> Samples:
        samples = to_samples(audio)
        if self._channels == 1:
            return samples
        return samples.reshape(-1, self._channels).mean(axis=1, dtype=np.float32)  # type: ignore[no-any-return]

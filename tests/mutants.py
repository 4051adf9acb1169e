"""Valid input with something wrong with it, the same on every run. PIPEFLOW_FUZZ=50 tries more."""

import json
import os
import random

SCALE = int(os.environ.get("PIPEFLOW_FUZZ", "1"))

# As JSON text. One nesting is within what Python can parse, but not within what it can then walk.
ODD_VALUES = [
    *["null", "true", "0", "-1", "0.5", "1e308", "1e999", "NaN", "9" * 400, '""', '"x"', '"é\\0"'],
    *['"\\ud800"', "[]", "[null]", "{}", '{"":[]}', '{"a":' * 700 + "0" + "}" * 700, "[" * 5000],
]
ODD_BYTES = [
    b"\0",
    b"\xff" * 4,
    b"\0" * 4,
    b"\r\n",
    b"9" * 30,
    *(bytes([c]) for c in b'[]%=:" -\x80'),
]
_HOLE = "<the odd value>"


def damaged(data, count):
    """Copies with one to three stretches overwritten, put in, repeated, dropped or cut off."""
    dice = random.Random(data)
    for _ in range(count * SCALE):
        copy = bytearray(data)
        for _ in range(dice.randint(1, 3)):
            at, size = dice.randint(0, len(copy)), dice.choice([1, 1, 2, 4, 16])
            odd = dice.choice([dice.randbytes(1), dice.choice(ODD_BYTES)])
            edits = [(len(odd), odd)] * 4 + [(0, odd), (0, copy[at : at + size]), (size, b"")]
            length, new = dice.choice([*edits, (len(copy), b"")])
            copy[at : at + length] = new
        yield bytes(copy)


def altered(value):
    """JSON texts: each part of `value` in turn left out, or swapped for each odd value."""
    for variant in _variants(value):
        text, hole = json.dumps(variant), json.dumps(_HOLE)
        yield from (text.replace(hole, odd) for odd in ODD_VALUES) if hole in text else [text]
    yield from (each.decode(errors="replace") for each in damaged(json.dumps(value).encode(), 10))


def _variants(value):
    yield _HOLE
    if isinstance(value, dict):
        for key in value:
            yield {name: each for name, each in value.items() if name != key}
            yield from (value | {key: each} for each in _variants(value[key]))
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield [*value[:at], *value[at + 1 :]]
            yield from ([*value[:at], each, *value[at + 1 :]] for each in _variants(item))


def altered_series(messages):
    """Lists of JSON texts, with one message altered, left out, repeated or brought to the front."""
    texts = [json.dumps(each) for each in messages]
    for at, message in enumerate(messages):
        before, after = texts[:at], texts[at + 1 :]
        yield from ([*before, each, *after] for each in altered(message))
        yield from (before + after, before + texts[at : at + 1] * 2 + after)
        yield [texts[at], *before, *after]


def sample(inputs, count):
    """For a parser that is slow to try."""
    inputs = list(inputs)
    return random.Random(0).sample(inputs, min(count * SCALE, len(inputs)))


class Outcomes:
    """Each input must give a result or an `error`, and the run as a whole must have seen both."""

    def __init__(self, error=()):
        self._error, self._seen, self._faults = error, set(), {}

    def __call__(self, input):
        self._input = input
        return self

    def __enter__(self):
        self._is_refused = False

    def refused(self, is_refused=True):
        """For a parser that says so without raising."""
        self._is_refused = bool(is_refused)

    def __exit__(self, kind, error, traceback):
        if error is None or isinstance(error, self._error):
            self._seen.add(self._is_refused or error is not None)
        elif isinstance(error, Exception):
            self._faults.setdefault(repr(error)[:80], ascii(self._input)[:600])
        return isinstance(error, Exception)

    def check(self):
        faults = [f"{error} from {input}" for error, input in self._faults.items()]
        assert not faults, "\n".join(faults[:5])
        assert self._seen == {True, False}, "the inputs were all refused, or all accepted"

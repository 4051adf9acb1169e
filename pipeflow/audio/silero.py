"""Voice activity detection with the Silero model."""

import os
import threading
from collections.abc import Hashable, Sequence
from functools import cache
from pathlib import Path
from typing import Self

import numpy as np

from pipeflow.audio.pcm import Samples
from pipeflow.audio.vad import VAD, WINDOW_MS
from pipeflow.extras import needs_extra

with needs_extra("vad"):
    from pipeflow.audio.onnx import onnxruntime

BUNDLED_MODEL = Path(__file__).parent / "weights" / "silero_vad.onnx"

_BLANK_STATE = np.zeros((2, 128), np.float32).tobytes()
# Over a long silence the model's state drifts until it misses quiet speech, so it starts afresh.
_IDLE_PROBABILITY = 0.1
_MAX_IDLE_WINDOWS = 10_000 // WINDOW_MS

_loading = threading.Lock()


@cache
def _session(model: Path) -> onnxruntime.InferenceSession:
    if not model.is_file():
        raise FileNotFoundError(f"There is no Silero VAD model at {model}")
    options = onnxruntime.SessionOptions()
    # A window is too little work to share out, and idle workers would spin.
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's errors have no narrower base.
        raise ValueError(f"{model} is not an ONNX model: {error}") from error
    if {arg.name for arg in session.get_inputs()} != {"input", "state", "sr"}:
        raise ValueError(f"{model} is not a Silero VAD model that takes 'input', 'state' and 'sr'")
    return session


class SileroVAD(VAD):
    """A `VAD` on Silero's model: the copy in this package, or the ONNX file that `model` names.

    A process loads each model once, in `load` or else on first use.
    """

    def __init__(self, *, model: str | os.PathLike[str] = BUNDLED_MODEL, **settings: float) -> None:
        """`settings` are those of `VAD`: `start_after`, `stop_after` and `threshold`."""
        super().__init__(**settings)
        self._model = Path(model).absolute()
        self._session: onnxruntime.InferenceSession = None
        self._state, self._lead = _BLANK_STATE, b""
        self._idle_windows = 0

    def load(self) -> None:
        with _loading:  # Calls that begin together would each fill the cache.
            self._session = _session(self._model)

    @property
    def batch_key(self) -> Hashable:
        return self._session if type(self) is SileroVAD else id(self)

    def speech_probability(self, window: Samples, sample_rate: int) -> float:
        return self._run([self], window[None], sample_rate)[0]

    @classmethod
    def score(cls, detectors: Sequence[Self], windows: Samples, sample_rate: int) -> list[float]:
        score = cls._run if cls is SileroVAD else super().score  # a subclass may score its own way
        return score(detectors, windows, sample_rate)

    @classmethod
    def _run(cls, detectors: Sequence[Self], windows: Samples, sample_rate: int) -> list[float]:
        if detectors[0]._session is None:
            detectors[0].load()
        # The model wants each window led by the last eighth of the one before.
        count, overlap = len(windows), windows.shape[1] // 8
        for each in detectors:
            is_first_at_this_rate = len(each._lead) != overlap * windows.itemsize
            if is_first_at_this_rate or each._idle_windows >= _MAX_IDLE_WINDOWS:
                each._idle_windows, each._state = 0, _BLANK_STATE
                each._lead = bytes(overlap * windows.itemsize)
        # Kept as bytes, which are quicker to cut and join than small arrays.
        leads = np.frombuffer(b"".join([each._lead for each in detectors]), np.float32)
        states = np.frombuffer(b"".join([each._state for each in detectors]), np.float32)
        inputs = {
            "input": np.concatenate((leads.reshape(count, -1), windows), axis=1),
            "state": np.ascontiguousarray(states.reshape(count, 2, -1).swapaxes(0, 1)),
            "sr": np.array(sample_rate, np.int64),
        }
        output, state = detectors[0]._session.run(None, inputs)
        probabilities: list[float] = output[:, 0].tolist()
        all_states, all_leads = state.swapaxes(0, 1).tobytes(), windows[:, -overlap:].tobytes()
        state_size, lead_size = len(_BLANK_STATE), overlap * windows.itemsize
        for row, each in enumerate(detectors):
            each._state = all_states[row * state_size : (row + 1) * state_size]
            each._lead = all_leads[row * lead_size : (row + 1) * lead_size]
            is_idle = probabilities[row] < _IDLE_PROBABILITY
            each._idle_windows = each._idle_windows + 1 if is_idle else 0
        return probabilities

    def reset(self) -> None:
        super().reset()
        self._lead = b""

"""Voice activity detection with the Silero model."""

import os
import threading
from functools import cache
from pathlib import Path

import numpy as np

from pipeflow.audio.pcm import Samples
from pipeflow.audio.vad import VAD, WINDOW_MS
from pipeflow.extras import needs_extra

with needs_extra("vad"):
    from pipeflow.audio.onnx import onnxruntime

BUNDLED_MODEL = Path(__file__).parent / "weights" / "silero_vad.onnx"

_BLANK_STATE = np.zeros((2, 1, 128), np.float32)
_NO_LEAD = np.zeros(0, np.float32)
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
        self._state: Samples = _BLANK_STATE
        self._lead: Samples = _NO_LEAD
        self._idle_windows = 0

    def load(self) -> None:
        with _loading:  # Calls that begin together would each fill the cache.
            self._session = _session(self._model)

    def speech_probability(self, window: Samples, sample_rate: int) -> float:
        if self._session is None:
            self.load()
        # The model wants each window led by the last eighth of the one before.
        overlap = len(window) // 8
        first_at_this_rate = len(self._lead) != overlap
        if first_at_this_rate or self._idle_windows >= _MAX_IDLE_WINDOWS:
            self._idle_windows = 0
            self._state = _BLANK_STATE
            self._lead = np.zeros(overlap, np.float32)
        inputs = {
            "input": np.concatenate((self._lead, window))[None],
            "state": self._state,
            "sr": np.array(sample_rate, np.int64),
        }
        output, self._state = self._session.run(None, inputs)
        self._lead = window[-overlap:]
        probability = float(output[0, 0])
        self._idle_windows = self._idle_windows + 1 if probability < _IDLE_PROBABILITY else 0
        return probability

    def reset(self) -> None:
        super().reset()
        self._lead = _NO_LEAD

"""Records a call's frames to a JSON Lines file, for replay and for `pipeflow timeline`."""

from pipeflow.observers.frames.recorder import FrameRecorder

__all__ = ["FrameRecorder"]

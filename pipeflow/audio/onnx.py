"""Imports onnxruntime with its telemetry off."""

import os

# Unless it sees this before it starts, onnxruntime reports its use to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

__all__ = ["onnxruntime"]

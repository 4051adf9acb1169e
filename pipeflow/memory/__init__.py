"""Remembers callers from one call to the next. The stores that need extras have own modules."""

from pipeflow.memory.processor import CallerMemory
from pipeflow.memory.sqlite import SQLiteStore
from pipeflow.memory.store import MemoryStore, Turn

__all__ = ["CallerMemory", "MemoryStore", "SQLiteStore", "Turn"]

"""Synchronous sample logic. All PCM is 16-bit little-endian bytes with interleaved channels."""

"""Observers that follow a call. Each imports from its own module."""

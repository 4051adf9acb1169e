"""Processors, and the machinery that runs them.

Authors of processors need `processor`; applications need `pipeline` or `worker`. Underneath, a
`Run` holds one `Stage` for each processor, and each stage reads its own `Inbox`. To follow a frame,
read `link` and then `stage`. To follow a pipeline, read `run`, `lifetime` and `drain`.
"""

"""Tool calls: how a context keeps them, and running them. `pipeflow.functions` has the schemas."""

"""Tools: their schemas, their calls in a context, and running them."""

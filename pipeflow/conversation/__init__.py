"""What was said: the context, whose turn it is, sentences and tools."""

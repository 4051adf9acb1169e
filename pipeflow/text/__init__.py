"""Text on its way to speech: sentences, words and what can be said aloud."""

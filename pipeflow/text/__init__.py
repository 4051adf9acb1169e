"""Logic on plain text: sentences, words, what can be said aloud, what a caller means, JSON."""

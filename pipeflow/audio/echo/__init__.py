"""Recognises the bot's own audio in the caller's, and takes it out."""

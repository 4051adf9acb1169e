"""Speech and language services: the base classes, and a module for each provider."""

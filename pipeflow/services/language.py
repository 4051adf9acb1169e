"""Language tags, for providers that know a language but not its regions."""


def without_region(language: str) -> str:
    """Return "en" for "en-GB", "en_GB" or "EN"."""
    return language.replace("_", "-").partition("-")[0].lower()

"""Language tags, for providers that don't take them as they are written."""


def without_region(language: str) -> str:
    """Return "en" for "en-GB", "en_GB" or "EN"."""
    return language.replace("_", "-").partition("-")[0].lower()


def region_of(language: str) -> str | None:
    """Return "GB" for "en-GB" or "en_gb", and "TW" for "zh-Hant-TW"."""
    _, *subtags = language.replace("_", "-").upper().split("-")
    return next((each for each in subtags if len(each) == 2), None)

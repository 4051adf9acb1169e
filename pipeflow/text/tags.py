"""Tags for a voice, such as SSML's, which only work if a request has both halves of a pair.

A *style* may span a whole reply, so it is closed after each request and opened again in the next.
Any other pair, such as `<spell>`, means something as a whole, and is not cut.
"""

from pipeflow.text.patterns import STOPS, TAG, compiled
from pipeflow.text.vocabulary import word_set

_STYLES = word_set("""
    speak p s prosody emphasis voice lang
    amazon:domain amazon:effect amazon:emotion google:style mstts:express-as
""")
# These have no second half, even when they are written without a slash.
_SINGLE = word_set("break mark br hr img laugh chuckle sigh cough sniffle groan yawn gasp")
# Far more than a reply has a use for. They keep what is added to a request small.
_MOST_OPEN, _MOST_WAITING = 8, 500


def open_tags(text: str) -> list[str]:
    """The opening tags that `text` doesn't close, outermost first."""
    opened: list[str] = []
    for tag in compiled(TAG).findall(text) if "<" in text else ():
        name = _name_of(tag)
        if tag.startswith("</"):
            if name in (names := list(map(_name_of, reversed(opened)))):
                del opened[-1 - names.index(name) :]
        elif not tag.endswith("/>") and name.lower() not in _SINGLE:
            opened.append(tag)
    return opened


def ends_inside_pair(text: str) -> bool:
    """Whether a cut here would part two tags that must stay together."""
    return "<" in text and not all(map(_is_style, open_tags(text)))


class WholeTags:
    """Takes the requests of one reply in turn, and makes the tags of each work on their own."""

    def __init__(self) -> None:
        self._styles: list[str] = []
        self._waiting = ""

    def complete(self, text: str) -> str:
        """Return "" for tags with no words, which go with the next request, if there is one."""
        if not (self._styles or self._waiting or "<" in text):
            return text
        if compiled(rf"(?:{TAG}|[\s,{STOPS}])*+").fullmatch(text):
            if len(self._waiting) < _MOST_WAITING:
                self._waiting += "".join(compiled(TAG).findall(text))
            return ""
        text, self._waiting = "".join([*self._styles, self._waiting, text]), ""
        styles = list(filter(_is_style, open_tags(text)))
        self._styles = styles[:_MOST_OPEN]
        return text + "".join(f"</{_name_of(tag)}>" for tag in reversed(styles))


def _is_style(tag: str) -> bool:
    return _name_of(tag).lower() in _STYLES


def _name_of(tag: str) -> str:
    return tag.strip("</>").split()[0]

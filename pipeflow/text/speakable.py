"""Removing what is meant for the eye from text that is about to be spoken."""

import re

from pipeflow.text.patterns import ALPHANUMERIC, EMOJI_RUN, LINK_TARGET, TAG, compiled

_FENCE_OR_RULE = r"(?:```++|~~~++) ?[\w+#-]*+|[-=*_|: ]*+"
# Quotation marks, bullets, check boxes and heading marks, which may nest.
_LINE_MARKS = r"^(?:>++ |>++(?=[^\W\d])|[-*+•◦‣] |\[[ xX]\] |#{1,6} )+"
_LINK = rf"(?:!?\[([^\[\]]*+))?\]{LINK_TARGET}"
_INLINE_MARK = rf"(?P<tag>{TAG})|(?P<emoji>(?: ?{EMOJI_RUN})+)|\*++|_++|`++|~~++"


def speakable(text: str) -> str:
    """Return a sentence without its markdown and emoji, or "" if that leaves nothing to say.

    Emphasis marks need not be paired, since a span may begin in one sentence and end in another.
    Tags such as `<break time="1s"/>` are kept as they are.
    """
    spoken = " ".join(" ".join(map(_speakable_line, text.splitlines())).split())
    return spoken if compiled(ALPHANUMERIC).search(spoken) else ""


def _speakable_line(line: str) -> str:
    line = " ".join(line.split())
    if compiled(_FENCE_OR_RULE).fullmatch(line):
        return ""
    if line.startswith("#"):
        line = re.sub(r" #++$", "", line)
    line = compiled(_LINE_MARKS).sub("", line)
    if line.startswith("|") or line.endswith("|") or " | " in line:
        line = ", ".join(filter(None, map(str.strip, line.split("|"))))
    line = compiled(_LINK).sub(r"\1", line)
    return compiled(_INLINE_MARK).sub(_replace_mark, line)


def _replace_mark(match: re.Match[str]) -> str:
    mark, line = match[0], match.string
    before, after = line[match.start() - 1 : match.start()], line[match.end() : match.end() + 1]
    if match["tag"]:
        return mark
    if match["emoji"]:
        return " " if after.isalnum() or (mark[0] == " " and after not in ".,!?;:)") else ""
    if mark[0] == "_":
        return mark if before.isalnum() and after.isalnum() else ""
    if mark[0] == "*" and _is_said(match, before, after):
        return mark
    return ""


def _is_said(stars: re.Match[str], before: str, after: str) -> bool:
    """Whether asterisks are arithmetic or a telephone key, as in "2*3" and "dial *67"."""
    if before == after == " " or (before.isdigit() and after.isdigit()):
        return True
    if stars[0] != "*" or before != " ":
        return False
    following = stars.string.find("*", stars.end())
    is_closed = following > 0 and stars.string[following - 1] != " "
    return after in ".,?" or (after.isdigit() and not is_closed)

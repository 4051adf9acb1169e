"""What a caller's words mean for turn taking. The word lists are English."""

import re
from difflib import SequenceMatcher
from enum import Enum, auto

from pipeflow.text.vocabulary import word_set
from pipeflow.text.words import split_words


class Intent(Enum):
    TURN = auto()  # the caller wants the floor
    FEEDBACK = auto()  # they are only showing that they are listening
    ECHO = auto()  # these are the bot's own words


_OBJECTIONS = word_set("no nope not stop wait don't sorry hold hang")
_ASSENTS = r"m+-?h+m+|mm+ hm+|uh[- ]?huh|yes|yeah|yep|yup|ok|okay|sure|all ?right|right|good|great"
# In Japanese and Chinese each character counts as a word.
_MURMURS = r"m+|h+m+|a+h+a?|o+h+|u+h+|u+m+|erm?|wow|cool|nice|i see|got it|go on|う ん|え え|嗯"
_FEEDBACK = re.compile(rf"(?:(?:{_ASSENTS}|{_MURMURS}) ){{1,4}}")
_ASSENT = re.compile(rf"\b(?:{_ASSENTS})\b")
# A transcriber's note, such as "[cough]".
_NOTE = re.compile(r"\[[^\[\]]{1,30}\]|\([^()]{1,30}\)|\*[^*]{1,30}\*")
_NOISE = re.compile(r"(?i)cough|sneez|sniff|throat|laugh|sigh|breath|noise|music|silence|blank")
_WITHOUT_PUNCTUATION = re.compile(r"(?s)\w(?:.*\w)?")
_QUESTION_MARKS = "?？؟"
_SENTENCE_END = re.compile(r"(?<=[.!?؟])\s+|(?<=[。！？])")

_LEADS_ON = word_set(
    "and but or because if although unless whether than um umm uh uhh er erm the a an my your our "
    "their of to for with from at about into is are was were i i'm i'd i'll it's"
)
_SHORT_ANSWER = re.compile(r"\b(?:it|he|she|they|we|there|you|i|that) (?:is|are|was|were)$")


def plain_words(text: str) -> list[str]:
    pieces = split_words(text[-1000:].casefold().replace("’", "'"))
    return [word[0] for word in map(_WITHOUT_PUNCTUATION.search, pieces) if word]


def is_short_answer(text: str) -> bool:
    word = " ".join(plain_words(text))
    return word in _OBJECTIONS or bool(_ASSENT.fullmatch(word))


def is_noise(text: str) -> bool:
    """Only known notes count: "[card number]" may be what a redactor left of a turn."""
    return not _NOTE.sub("", text).strip(" .") and bool(_NOISE.search(text))


def sounds_unfinished(text: str) -> bool:
    """A full stop proves nothing, since transcribers put one after anything."""
    text = text.rstrip()
    if text.endswith((",", "...", "…", "-", "—", "、", "，")):
        return True
    words = plain_words(text[-100:])
    if not words or text.endswith((*_QUESTION_MARKS, "!")) or text.rstrip(".").endswith(" A"):
        return False
    is_answer = words[0] in ("yes", "yeah", "no") and _SHORT_ANSWER.search(" ".join(words))
    return words[-1] in _LEADS_ON and not is_answer


def intent_of(text: str, heard: str, coming: str, min_words: int = 1) -> Intent:
    """For words said over a reply. `coming` is the rest of the sentence that was being spoken."""
    words = plain_words(_NOTE.sub(" ", text))
    sentences = _SENTENCE_END.split((heard + coming).strip())
    follows_question = any(mark in "".join(sentences[-2:]) for mark in _QUESTION_MARKS)
    objects = bool(_OBJECTIONS.intersection(words))
    if (len(words) > 2 or not objects) and _is_echo(words, heard, sentences, follows_question):
        return Intent.ECHO
    phrase = " ".join(words) + " "
    if objects or (follows_question and _ASSENT.search(phrase)):
        return Intent.TURN
    is_feedback = len(words) < max(min_words, 1) or (len(words) < 9 and _FEEDBACK.fullmatch(phrase))
    return Intent.FEEDBACK if is_feedback else Intent.TURN


def _is_echo(words: list[str], heard: str, sentences: list[str], follows_question: bool) -> bool:
    spoken, so_far = plain_words(" ".join(sentences)), len(plain_words(heard))
    latest = max(so_far - len(words) - 2, 0)
    if follows_question:  # an answer often repeats part of its question, but seldom the start
        is_start = len(words) > 2 and any(plain_words(each)[:3] == words[:3] for each in sentences)
        return is_start and _share_in(words, spoken[latest:]) == 1
    if len(words) < 3:  # so little is no proof, unless the bot has only just said it
        return _share_in(words, spoken[latest : so_far + len(words)]) == 1
    # One wrong word in a few may be the very correction that the caller is making.
    return _share_in(words, spoken) >= (1 if len(words) < 8 else 0.85)


def _share_in(words: list[str], spoken: list[str]) -> float:
    """The share of `words` that are in `spoken`, in runs."""
    runs = SequenceMatcher(None, words, spoken, autojunk=False).get_matching_blocks()
    return sum(run.size for run in runs if run.size >= min(len(words), 3)) / max(len(words), 1)

"""`pipeflow talk` on the real local models, from the end of the question to the first audio."""

import re
import subprocess
import sys
import tempfile

from attrs import frozen

from benchmarks.tables import table

QUESTIONS = (
    "What is the capital of France?",
    "My sister and I want to take a long trip by train next spring, once her exams are over. "
    "We would like to begin in Lisbon, spend a few days in Madrid, and then go north over the "
    "mountains. She has asked me to book a hotel for the last night, so remind me, what is the "
    "capital of France?",
)


@frozen
class Talk:
    """Seconds, as the command itself reports them."""

    words: int
    total: float
    parts: dict[str, float]


def talks() -> list[Talk]:
    return [_ask(each) for each in QUESTIONS]


def talk_table(rows: list[Talk]) -> str:
    names = {"stt": "Whisper", "llm": "LLM, to its first sentence", "tts": "Piper"}

    def cells(row: Talk) -> list[str]:
        return [f"{each:.2f} s" for each in (row.total, *map(row.parts.get, names))]

    head = ["Question", "To first audio", *names.values()]
    return table(head, ([f"{row.words} words", *cells(row)] for row in rows))


def _ask(question: str) -> Talk:
    command = [sys.executable, "-m", "pipeflow", "talk", "--say", question]
    with tempfile.TemporaryDirectory() as folder:
        output = subprocess.check_output([*command, "-o", f"{folder}/reply.wav"], text=True)
    if "Paris" not in output:
        raise RuntimeError(f"the question was not answered:\n{output}")
    seconds = {name: float(each) for name, each in re.findall(r"(\w+):? (\d+\.\d+) s", output)}
    return Talk(len(question.split()), seconds.pop("time"), seconds)

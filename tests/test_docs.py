"""Every Python snippet in the manual runs, and so does each example program."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
import soundfile
import trio

import pipeflow

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


@pytest.mark.parametrize("page", list(filter(snippets, PAGES)), ids=lambda page: page.name)
def test_the_snippets_of_a_page_run(page, tmp_path, monkeypatch, jfk):
    monkeypatch.chdir(tmp_path)
    soundfile.write("question.wav", *soundfile.read(jfk, 40_000, dtype="int16"))
    names = {"__name__": "__main__"}
    for snippet in snippets(page):
        exec(compile(snippet, str(page), "exec"), names)
    for name, test in list(names.items()):
        if name.startswith("test_") and inspect.iscoroutinefunction(test):
            trio.run(test)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target


def test_every_frame_is_in_the_reference():
    reference = (ROOT / "docs/frames.md").read_text(encoding="utf-8")
    frames = [name for name in pipeflow.frames.__all__ if name.endswith("Frame")]
    assert [name for name in frames if f"`{name}" not in reference] == []


def test_the_talk_example_answers_a_recording(jfk, tmp_path):
    command = [sys.executable, ROOT / "examples/talk.py", jfk, tmp_path / "reply.wav"]
    user, assistant = subprocess.check_output(command, text=True).lower().splitlines()
    assert "ask what you can do for your country" in user
    assert assistant.startswith("assistant: ")
    assert (tmp_path / "reply.wav").stat().st_size > 20_000

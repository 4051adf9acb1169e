import json
import os
from datetime import datetime
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeflow import LLMContext, LLMContextAggregatorPair, LLMRunFrame, SystemFrame
from pipeflow.testing import ScriptedLLM, ToolCall, run_frames

VERSION_1 = Path(__file__).parents[1] / "data" / "context-v1.json"

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


def saying(text, **extra):
    return LLMContext([{"role": "user", "content": text, **extra}])


@given(st.text(), values)
def test_any_text_and_extra_keys_come_back_exactly(text, extra):
    context = saying(text, extra=extra)
    context.set_tools([{"type": "search", "extra": extra}])
    context.update_settings({"extra": extra})
    assert repr(vars(LLMContext.from_json(context.to_json()))) == repr(vars(context))


def test_a_file_is_readable_utf_8_even_with_half_a_surrogate_pair(tmp_path):
    saying("مرحبا 👋 \\\ud83d").save(path := tmp_path / "call.json")
    assert "مرحبا 👋" in path.read_text(encoding="utf-8")
    assert LLMContext.load(path).messages[0]["content"] == "مرحبا 👋 \\\ud83d"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_keeps_opening(tmp_path, encoding):
    text = VERSION_1.read_text(encoding="utf-8")
    (path := tmp_path / "call.json").write_text(text, encoding=encoding)
    context = LLMContext.load(path)
    assert {"version": 1, **vars(context)} == {**json.loads(text), "state": {}}
    assert context.messages[1]["name"] == "Zoë"


async def test_a_tool_that_was_running_loads_with_an_unknown_outcome():
    pair, saved = LLMContextAggregatorPair(), []

    async def book():
        saved.append(pair.context.to_json())
        saved.append(pair.context.messages[1]["content"])

    llm = ScriptedLLM([ToolCall("book"), "Done."])
    pair.context.set_tools([book])
    await run_frames([pair.user, llm, pair.assistant], [LLMRunFrame()])
    loaded = LLMContext.from_json(saved[0]).messages[1]["content"]
    assert [json.loads(each)["status"] for each in (loaded, saved[1])] == ["unknown", "running"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not valid JSON"),
        ('{"version": 1, "messages": [', "not valid JSON.*column 29"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
        ("[]", "'version'"),
        ('{"version": true, "messages": []}', "'version'"),
        ('{"version": 2, "turns": []}', "version 2.*upgrade"),
        ('{"version": 1}', "no 'messages'"),
        ('{"version": 1, "messages": [], "tool": []}', "unknown keys.*tool"),
        ('{"version": 1, "messages": {}}', "must be a list"),
        ('{"version": 1, "messages": [{"content": ""}]}', r"messages\[0\].*'role'"),
        ('{"version": 1, "messages": [], "tools": [1]}', r"tools\[0\]"),
        ('{"version": 1, "messages": [], "settings": []}', "settings must be a dict"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, text, cause):
    (path := tmp_path / "call.json").write_text(text)
    with pytest.raises(ValueError, match=rf"call\.json: .*{cause}"):
        LLMContext.load(path)


@pytest.mark.parametrize(
    "value", [datetime(2026, 1, 1), b"", float("nan"), {1}, SystemFrame(), ToolCall("a")]
)
def test_a_value_that_would_not_come_back_is_refused(value):
    with pytest.raises(ValueError, match="a value that JSON can't"):
        saying("Hi", extra=[value]).to_json()


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def disk_full(_):
        raise OSError("disk full")

    saying("old").save(path := tmp_path / "call.json")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="disk full"):
        saying("new").save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert LLMContext.load(path).messages == saying("old").messages

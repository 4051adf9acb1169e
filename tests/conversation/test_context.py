import base64

import pytest

from pipeflow import (
    LLMContext,
    LLMContextAggregatorPair,
    LLMMessagesAppendFrame,
    LLMMessagesUpdateFrame,
    LLMSetToolsFrame,
    LLMUpdateSettingsFrame,
)

HELLO = {"role": "user", "content": "my PIN is 1234"}
RIDE = {"type": "function", "function": {"name": "ride"}}


def test_it_keeps_using_the_callers_own_list():
    context = LLMContext(messages := [])
    context.add_message(HELLO)
    assert messages == [HELLO]
    context.set_messages([HELLO, HELLO])
    assert messages == context.get_messages() == [HELLO, HELLO]


def test_tools_and_settings():
    context = LLMContext(settings={"temperature": 0.7, "max_tokens": 9})
    context.update_settings({"temperature": 0})
    context.set_tools([RIDE, {"type": "web_search"}])
    assert context.get_settings() == {"temperature": 0, "max_tokens": 9}
    assert context.get_tools() == [RIDE, {"type": "web_search"}]


@pytest.mark.parametrize(
    "give",
    [
        LLMContext,
        LLMContext().add_messages,
        LLMContext().set_messages,
        lambda messages: setattr(LLMContext(), "messages", messages),
        LLMMessagesAppendFrame,
        LLMMessagesUpdateFrame,
    ],
)
@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([{"content": "hi"}], "needs a 'role'"),
        ([{"role": "bot"}], "unknown message role 'bot'"),
        (["hi"], "not str"),
        (HELLO, "must be a list"),
        ([HELLO, {"role": "user", "text": "hi"}], r"messages\[1\]: a user message needs 'content'"),
        ([{"role": "user", "content": 5}], "not int"),
        ([{"role": "user", "content": ["hi"]}], "a dict with a 'type'"),
        ([{"role": "user", "content": [{"type": "text"}]}], "a text part needs"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": "x"}]}], "'url'"),
        ([{"role": "tool", "content": "ok"}], "'tool_call_id'"),
        ([{"role": "assistant", "tool_calls": [{}]}], "'id'"),
    ],
)
def test_a_bad_message_fails_where_it_is_given(give, messages, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        give(messages)


@pytest.mark.parametrize(
    "give", [lambda tools: LLMContext(tools=tools), LLMContext().set_tools, LLMSetToolsFrame]
)
@pytest.mark.parametrize(
    ("tools", "cause"),
    [
        (RIDE, "must be a list"),
        (["ride"], "must be a function or a dict"),
        ([{"name": "ride"}], "needs a 'type'"),
        ([RIDE, {"type": "function"}], r"tools\[1\] needs a function's 'name'"),
        ([RIDE, RIDE], "more than one tool is named 'ride'"),
    ],
)
def test_a_bad_tool_fails_where_it_is_given(give, tools, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        give(tools)


@pytest.mark.parametrize("give", [LLMContext().update_settings, LLMUpdateSettingsFrame])
def test_settings_must_be_a_dict(give):
    with pytest.raises(TypeError, match="settings must be a dict"):
        give(["temperature"])


def test_assigning_messages_leaves_the_old_list_as_it_was():
    context = LLMContext(old := [HELLO])
    context.messages = new = []
    context.add_messages([HELLO, HELLO])
    assert (old, new) == ([HELLO], [HELLO, HELLO])


@pytest.mark.parametrize(
    ("kind", "image"),
    [
        ("png", b"\x89PNG\r\n\x1a\n..."),
        ("jpeg", b"\xff\xd8\xff\xe0..."),
        ("gif", b"GIF89a..."),
        ("webp", b"RIFF\n\0\0\0WEBP..."),
    ],
)
def test_an_image_becomes_a_part_beside_its_question(kind, image):
    context = LLMContext()
    context.add_image(image, "What is it?")
    url = f"data:image/{kind};base64,{base64.b64encode(image).decode()}"
    context.add_image(url)
    picture = {"type": "image_url", "image_url": {"url": url}}
    assert context.messages == [
        {"role": "user", "content": [{"type": "text", "text": "What is it?"}, picture]},
        {"role": "user", "content": [picture]},
    ]


@pytest.mark.parametrize(("image", "cause"), [(bytes(12), "raw pixels"), ("a.png", "read a file")])
def test_what_is_not_an_image_is_refused(image, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        LLMContext().add_image(image)


def test_its_repr_has_none_of_the_conversation():
    assert "1234" not in repr(LLMContext([HELLO]))


def test_a_pair_shares_one_context_in_all_its_spellings():
    pair = LLMContextAggregatorPair()
    user, assistant = pair
    assert user is pair.user is pair.user()
    assert assistant is pair.assistant is pair.assistant()
    assert user.context is assistant.context is pair.context

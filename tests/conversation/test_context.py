import pytest

from pipeflow import LLMContext, LLMContextAggregatorPair, LLMMessagesAppendFrame

HELLO = {"role": "user", "content": "my PIN is 1234"}


def test_it_keeps_using_the_callers_own_list():
    context = LLMContext(messages := [])
    context.add_message(HELLO)
    assert messages == [HELLO]
    context.set_messages([HELLO, HELLO])
    assert messages == context.get_messages() == [HELLO, HELLO]


def test_tools_and_settings():
    context = LLMContext(settings={"temperature": 0.7, "max_tokens": 9})
    context.update_settings({"temperature": 0})
    context.set_tools([{"type": "function"}])
    assert context.get_settings() == {"temperature": 0, "max_tokens": 9}
    assert context.get_tools() == [{"type": "function"}]


@pytest.mark.parametrize("give", [LLMContext, LLMContext().add_messages, LLMMessagesAppendFrame])
@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([{"content": "hi"}], "needs a 'role'"),
        ([{"role": "bot"}], "unknown message role 'bot'"),
        (["hi"], "not str"),
        (HELLO, "must be a list"),
    ],
)
def test_a_bad_message_fails_where_it_is_given(give, messages, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        give(messages)


def test_its_repr_has_none_of_the_conversation():
    assert "1234" not in repr(LLMContext([HELLO]))


def test_a_pair_shares_one_context_in_all_its_spellings():
    pair = LLMContextAggregatorPair()
    user, assistant = pair
    assert user is pair.user is pair.user()
    assert assistant is pair.assistant is pair.assistant()
    assert user.context is assistant.context is pair.context

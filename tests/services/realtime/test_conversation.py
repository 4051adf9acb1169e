from hypothesis import given, settings
from hypothesis import strategies as st

from pipeflow.services.openai.realtime.conversation import Conversation, Item

LINES = st.tuples(st.sampled_from(["user", "assistant"]), st.text("ab", min_size=1, max_size=3))


def joined(lines):
    return "".join(role[0].upper() + letter for role, text in lines for letter in text)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.lists(LINES, max_size=8), max_size=5))
def test_the_server_follows_any_series_of_edits(versions):
    conversation, server = Conversation(), []

    def wanted(lines):
        return [Item(*line, body={"line": line}) for line in lines]

    for lines in versions:
        for event in conversation.become(wanted(lines)):
            ids = ["root", *(each["id"] for each in server)]
            if "item" in event:
                server.insert(ids.index(event["previous_item_id"]), event["item"])
            else:
                del server[ids.index(event["item_id"]) - 1]
        assert joined(each["line"] for each in server) == joined(lines)
        assert [each["id"] for each in server] == [each.id for each in conversation.items]
        assert conversation.says(wanted(lines))

import pytest

from pipeflow.text.speakable import speakable


@pytest.mark.parametrize(
    ("text", "spoken"),
    [
        (" It is **very** _hot_, ~~not~~ *5 degrees*.\n", "It is very hot, not 5 degrees."),
        ("**This span goes on.", "This span goes on."),
        ("And ends here.__", "And ends here."),
        ("\n## Opening hours ##", "Opening hours"),
        ("> - [x] Buy `milk`", "Buy milk"),
        ("* One\n+ Two\n• Three", "One Two Three"),
        ("```sh\nls\n```", "ls"),
        ('See [the map](https://example.org/a_(b) "Map").', "See the map."),
        ("![A cat](cat.png) and the rest](https://example.org)", "A cat and the rest"),
        ("| Tea | $3 |", "Tea, $3"),
        ("All set 🎉.", "All set."),
        ("👩‍🍳 Cook😊now 🇫🇷 ❤️ (yes 👍🏽)", "Cook now (yes)"),
        ("Press 1️⃣", "Press 1"),
    ],
)
def test_markdown_and_emoji_are_removed(text, spoken):
    assert speakable(text) == spoken


@pytest.mark.parametrize(
    "text",
    [
        "2 * 3 is 2*3.",
        "Set max_retry_count.",
        "#1 in C#",
        "-5°C costs €3, or ~4.",
        "Dial *67, then press *.",
        '<say-as interpret-as="_a*">Hi</say-as>',
        "1. Sit down.",
        "می‌خواهم क्‍ष",
    ],
)
def test_what_is_said_is_kept(text):
    assert speakable(text) == text


@pytest.mark.parametrize("text", ["", " \n", "...", "---", "* * *", "|--|:-:|", "```py", "😊!"])
def test_nothing_is_left_of_marks_alone(text):
    assert speakable(text) == ""

import pytest

from pipeflow.text.speakable import Script, speakable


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
        ("Press *️⃣ or `*` or \\* or **#**.", "Press * or * or * or #."),
        ("Dial ***67** or `__init__`.", "Dial *67 or __init__."),
        ("**Note:** it is *very* __cold__, 这是*重要*的", "Note: it is very cold, 这是重要的"),
        ("3 ➕ 4 ✖️ 2", "3 + 4 × 2"),
        ("\n- 2 eggs\n- 9:30 am\n+ 3 figs\n- -4", "2 eggs 9:30 am 3 figs -4"),
        ("Prices:\n- $20 each\n- 10% off\n- 555 1234", "Prices: $20 each 10% off 555 1234"),
        ("> 1. Sit\n# 3 tips", "1. Sit 3 tips"),
        ("- > 5 mg", "> 5 mg"),
        ("\n- 5 degrees", "- 5 degrees"),
        ("\n> 40 kg", "> 40 kg"),
        (" * goes back.", "* goes back."),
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
        "> 5 mg is too much.",
        "- 5 degrees tonight.",
        "- $20 is your balance.",
        "+ 44 20 7946 0000",
        "#5 is ready, so press #",
        "Press '*' or (*) or “*”.",
        "*82 shows it, and *#06# or *21*5550100# don't.",
        "按*号键或*号键，再按*。",
        "A 5* hotel, an A* grade, *.txt, a*b*c and 2*(3+4)*5.",
        "The card is ****1234.",
        "Mail _kim_@example.com as kim_ or _kim.",
        "می‌خواهم क्‍ष",
    ],
)
def test_what_is_said_is_kept(text):
    assert speakable(text) == text


@pytest.mark.parametrize("text", ["", " \n", "...", "---", "* * *", "|--|:-:|", "```py", "😊!"])
def test_nothing_is_left_of_marks_alone(text):
    assert speakable(text) == ""


def test_emphasis_may_span_pieces_and_a_later_sign_is_still_said():
    pieces = ["*Stop.", " Wait 5* now.", " _Go on.", " Now_ press 5*."]
    assert list(map(Script().say, pieces)) == ["Stop.", "Wait 5 now.", "Go on.", "Now press 5*."]

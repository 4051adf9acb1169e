import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeflow.text.figures import written_out


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("$1,000,000.", "one million dollars."),
        ("$1 or $0.01", "one dollar or one cent"),
        ("£42.50,", "forty-two pounds and fifty pence,"),
        ("€2.5 million", "two point five million euros"),
        ("-$310.00", "minus three hundred ten dollars"),
        ("12,005.25 km", "twelve thousand five point two five km"),
        ("(415) 555-0100", "four one five, five five five, zero one zero zero"),
        ("+4420794600", "plus four four two zero seven nine four six zero zero"),
        ("2027-03-21", "March twenty-first, twenty twenty-seven"),
        ("30/12/2005", "December thirtieth, two thousand five"),
    ],
)
def test_figures_become_words(text, words):
    assert written_out(text) == words


def test_the_region_says_which_number_is_the_month():
    assert written_out("03/12/2027", "GB") == "December third, twenty twenty-seven"
    assert written_out("03/12/2027", "US") == "March twelfth, twenty twenty-seven"


@pytest.mark.parametrize(
    "text",
    [
        *["03/04/2027", "2027-13-45", "500-1000", "$5-10", "$5-$10", "$5k", "A$5", "€1.000"],
        *["€4,50", "1,2,300", "room 1204 at 3.5", '<mark name="$5"/>', "$" + "9" * 30],
    ],
)
def test_what_could_be_read_in_two_ways_is_left(text):
    assert written_out(text) == text


@settings(derandomize=True, deadline=None)
@given(st.text("0123456789٣$£,./-+() ", max_size=30))
def test_writing_out_twice_changes_nothing_more(text):
    assert written_out(once := written_out(text)) == once

import pytest

from pipeflow.text.alignment import WordAligner


@pytest.mark.parametrize(
    ("tokens", "slices"),
    [
        ("はい 、承知 しました。", "はい、|承知|しました。"),
        ("내 일 만 나 요", "내|일| 만|나|요"),
        ("HELLO cafe its open", "Hello,| café:| it's| open!"),
        ("Hi , you !", "Hi,|| you!|"),
        ("see this page now", '<a b="see"/>**See**| [this| page](http://now.example)| now.'),
        ("pay four dollars fifty today", "Pay|||| $4.50 today."),
        ("four dollars and fifty cents and tax", "||||||$4.50 and tax."),
        ("five dollars and then tax", "|||$5 and then| tax."),
        ("four dollars in dollars", "||$4 in| dollars."),
        ("ask doctor lee the doctor", "Ask|| Dr. Lee,| the| doctor."),
        ("two pounds of rice", "|||2 lb of rice."),
        ("open it", "1. Open| it."),
        ("one three", "One| two three."),
        ("start here we go", "Start|| a b c d e f here we| go."),
        ("午後 さん 時 です", "午後||3時|です。"),
    ],
)
def test_each_token_covers_its_slice_of_the_original(tokens, slices):
    aligner = WordAligner(slices.replace("|", ""))
    assert [aligner.advance(token) for token in tokens.split()] == slices.split("|")
    assert aligner.rest == ""


def test_a_token_may_hold_several_words():
    aligner = WordAligner("Take 2 pills, then rest.")
    assert aligner.advance("take two pills") == "Take 2 pills,"
    assert aligner.rest == " then rest."


def test_a_number_that_may_be_unfinished_stays_in_the_rest():
    aligner = WordAligner("Pay $4.50.")
    assert [aligner.advance(token) for token in ("pay", "four", "dollars")] == ["Pay", "", ""]
    assert aligner.rest == " $4.50."


def test_single_characters_find_their_place_again_after_a_number():
    aligner = WordAligner("Take 20 steps towards the harbour wall.")
    heard = "".join(map(aligner.advance, "take twenty steps towards the"))
    assert heard == "Take 20 steps towards the"

import pytest

PLAIN = {"early_answers": 0, "pause_on_sound": False}


@pytest.fixture(params=[PLAIN, {}], ids=["plain", "default"])
def turns(request):
    """Settings of turn taking: with answering early and pausing on a sound off, and then on."""
    return request.param

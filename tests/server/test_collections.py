import gc

from lines import serving


async def test_the_collector_is_left_as_it_was_found():
    before = gc.get_threshold()
    async with serving(print):
        assert gc.get_threshold()[0] > before[0]
        assert gc.get_freeze_count()
    assert (gc.get_threshold(), gc.get_freeze_count()) == (before, 0)

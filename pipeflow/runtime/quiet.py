"""Tells those who wait for it when some stages have nothing left to do."""

from collections.abc import Callable, Sequence

from pipeflow.runtime.stage import Stage


class Watchers(dict[Callable[[], None], tuple[Sequence[Stage], bool, int]]):
    """Each callback, with what it waits for. A dict, since every hop asks whether it is empty."""

    def when_quiet(
        self,
        stages: Sequence[Stage],
        callback: Callable[[], None],
        until_input: bool = False,
        first: int = 0,
    ) -> None:
        """Call `callback` once, when none of `stages` is busy, or the pipeline stops."""
        # Round from the last one found busy, so that following a frame takes a step for each hop.
        for index in range(first - len(stages), first):
            stage = stages[index]
            if (stage.load or stage.holds) and stage.is_busy(until_input):
                self[callback] = (stages, until_input, index % len(stages))
                return
        callback()

    def check(self) -> None:
        for callback, (stages, until_input, first) in tuple(self.items()):
            if self.pop(callback, None):
                self.when_quiet(stages, callback, until_input, first)

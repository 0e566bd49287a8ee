"""Several calls, timed one after the other as an application makes them."""

from collections.abc import Sequence

from allreduce_bench.runtime.collective import Collective


class InOrder(Collective):
    """Runs `collectives` in the given `order`, as one collective.

    Its time is the sum of the calls' times, and leaves out what Python does between the calls.
    """

    def __init__(self, collectives: Sequence[Collective], order: Sequence[int]) -> None:
        super().__init__(collectives[0].operands)
        self._collectives, self._order, self._current = collectives, order, collectives[0]
        self.spent = [0.0] * len(collectives)  # seconds so far

    @property
    def awaited(self) -> int | None:
        return self._current.awaited

    def __call__(self) -> None:
        for number in self._order:
            self._current = self._collectives[number]
            self.spent[number] += self._current.time(1, 1, None, None)[0]

    def _time_calls(self, calls: int) -> float:
        before = sum(self.spent)
        for _ in range(calls):
            self()
        return (sum(self.spent) - before) / calls

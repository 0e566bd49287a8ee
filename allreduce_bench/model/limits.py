"""Limits the simulator's work, and refuses early a schedule that would exceed the limit.

Work is counted in link crossings: a message that passes two links counts as two. A schedule yields
its steps one at a time, so its length is not known in advance. But every allreduce moves each
element at least 2(p−1) times, and each other collective moves at least p−1 times the vector in all.
The share of that volume which the first steps have moved therefore gives a forecast of the total
work.
"""

import math

from allreduce_bench.collectives import Kind
from allreduce_bench.errors import Unsupported
from allreduce_bench.topology.graph import Topology

MAX_CROSSINGS = 600_000_000
MAX_CLOCKS = 50_000_000  # lanes times nodes
MAX_SPREAD = 1 << 25  # ranks times diameter, the crossings of one step between distant ranks
# Even the shortest pass over numpy arrays takes about as long as this many crossings.
CALL_EFFORT = 1000
_FORECAST_FROM = 2_000_000  # no forecast is made before this many crossings
# Up to this many ranks, even a ring stays within MAX_SPREAD.
_ALWAYS_FITS = math.isqrt(2 * MAX_SPREAD)


class Budget:
    """A budget counts the work of simulating one plan.

    It raises Unsupported as soon as the forecast of the total work is above the limit.
    """

    def __init__(
        self, name: str, kind: Kind, topology: Topology, limit: int = MAX_CROSSINGS
    ) -> None:
        self._limit = min(limit, MAX_CROSSINGS)
        self._name, self._ranks = name, len(topology.live_ranks)
        # The least that all ranks together must send, in vectors. An all-to-all with a matrix may
        # send almost nothing, so its volume gives no forecast.
        self._vectors = self._ranks - 1 if kind.is_even else 0
        if kind.reduces and kind.is_replicated:
            self._vectors *= 2
        self._effort = self._moved = self._length = 0
        self._step_size = self._step_done = self._before_step = 0
        if topology.ranks > _ALWAYS_FITS:
            diameter = topology.healthy.diameter()
            if topology.ranks * diameter > MAX_SPREAD:
                raise Unsupported(
                    f"{topology.name} has routes of {diameter} hops, and the simulator's limit on "
                    f"ranks times hops is {MAX_SPREAD}; use {_ALWAYS_FITS} ranks or fewer, or a "
                    "topology with more dimensions"
                )

    def begin_step(self, transfers: int) -> None:
        """Note that a step with this many transfers begins."""
        self._step_size, self._step_done, self._before_step = transfers, 0, self._effort

    def begin_batch(self, transfers: int, moved: int, length: int) -> None:
        """Count a batch of the current step's transfers, for the forecast of the total work.

        The batch's `transfers` move `moved` elements in all, and show that the vector has at least
        `length` elements.
        """
        self._step_done += transfers
        self._moved += moved
        self._length = max(self._length, length)
        self.spend(transfers // 8)  # even a transfer that sends nothing takes some work

    def spend(self, crossings: int) -> None:
        """Count `crossings` link crossings. Raise Unsupported if the total will pass the limit."""
        self._effort += crossings + CALL_EFFORT
        if self._effort < _FORECAST_FROM:
            return
        # There are two forecasts: from the share of this step that is done, and from the share of
        # the collective's least volume that has already moved.
        this_step = (self._effort - self._before_step) * self._step_size / max(self._step_done, 1)
        scale = self._vectors * self._length / max(self._moved, 1)
        forecast = max(self._before_step + this_step, self._effort * scale, self._effort)
        if forecast > self._limit:
            fits = 1 << max(1, int(math.log2(self._ranks * (self._limit / forecast) ** 0.5)))
            raise Unsupported(
                f"{self._name} on {self._ranks} ranks is too large to simulate: about "
                f"{forecast / 1e6:,.0f} million link crossings, above the limit of "
                f"{self._limit // 10**6} million; use about {fits} ranks, fewer chunks, or an "
                "algorithm with fewer messages, as hring, halving or rmult"
            )

    def check_clocks(self, lanes: int, nodes: int) -> None:
        """Raise Unsupported if a clock for each lane on each node would take too much memory."""
        if lanes * nodes > MAX_CLOCKS:
            raise Unsupported(
                f"{self._name} has too many lanes to simulate on {nodes} nodes; "
                f"use at most {MAX_CLOCKS // nodes}"
            )

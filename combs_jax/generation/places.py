"""The host's account of which sequence holds which row and pages of the cache."""

import dataclasses

import numpy as np

from combs_jax.cache.pages import pages_for
from combs_jax.cache.store import PAGE
from combs_jax.generation.plan import Plan
from combs_jax.generation.requests import Request, reusable


@dataclasses.dataclass(eq=False)
class Place:
    """A request's room in the cache. It covers the whole answer, so a sequence never waits or is evicted."""

    request: Request
    row: int
    pages: list[int]
    filled: int  # tokens of the context that need no more prefill
    limit: int  # the length at which decoding stops
    copy_of: int | None = None  # the page from which its last, partly filled one is still to be copied
    lane: int = -1  # in the last decoding call
    assured: int = 0  # tokens that the calls so far generate at least, unless it stops
    closed: bool = False


class Places:
    """Requests come in sorted order, so the longest prefix that one can share is that of the one before it."""

    def __init__(self, plan: Plan, boundary: int | None) -> None:
        self.plan, self.boundary = plan, boundary  # longrope's
        self._rows, self._free = list(range(plan.rows))[::-1], list(range(plan.pool))[::-1]
        self._holders = [0] * plan.pool
        self._last: tuple[Request, list[int]] | None = None  # holds its context's pages, even when it is finished

    def _hold(self, pages: list[int], change: int) -> None:
        for page in pages:
            self._holders[page] += change
            if not self._holders[page]:
                self._free.append(page)

    def _remember(self, last: tuple[Request, list[int]] | None) -> None:
        self._hold(last[1] if last else [], 1)
        self._hold(self._last[1] if self._last else [], -1)
        self._last = last

    def take(self, request: Request) -> Place | None:
        """Room for the request, or None until others have finished."""
        if not self._rows:
            return None
        filled = reusable(self._last[0], request) if self._last else 0
        earlier = self._last[1] if self._last else []
        pages, copy_of = earlier[: filled // PAGE], earlier[filled // PAGE] if filled % PAGE else None
        wanted = request.pages - len(pages) if self.plan.pool else 0
        if wanted > len(self._free):
            if len(self._rows) < self.plan.rows or self._last is None:
                return None
            self._remember(None)  # nothing else is in the way
            return self.take(request)
        pages += [self._free.pop() for _ in range(wanted)]
        self._hold(pages if copy_of is None else [*pages, copy_of], 1)
        if self.plan.shares and copy_of is None:
            self._remember((request, pages[: pages_for(len(request.context))]))
        limit = request.end
        if self.boundary is not None and len(request.ids) <= self.boundary:
            limit = min(limit, self.boundary + 1)
        return Place(request, self._rows.pop(), pages, filled, limit, copy_of)

    def take_copy(self, place: Place) -> tuple[int, int]:
        """The source and target of the place's page copy, which the caller makes before anything else is written."""
        assert place.copy_of is not None
        self._hold([place.copy_of], -1)
        return place.copy_of, place.pages[place.filled // PAGE]

    def give_back(self, place: Place) -> None:
        place.closed = True
        self._rows.append(place.row)
        self._hold(place.pages, -1)

    def addresses(self, places: list[Place], width: int) -> tuple[np.ndarray | None, np.ndarray | None]:
        """`Span.rows` and `Span.table` for a batch that starts with these places."""
        plan = self.plan
        table = np.full((width, pages_for(plan.max_len)), -1, np.int32) if plan.pool else None
        rows = np.zeros(width, np.int32)
        for index, place in enumerate(places):
            rows[index] = place.row
            if table is not None:
                table[index, : len(place.pages)] = place.pages
        return None if plan.shares or plan.rows == width == 1 else rows, table

"""Choose a codec's settings so that its curve spans a PSNR range.

Each point corrects the search's estimate, so the inner points are measured first and the ends, which must not
fall short, last.
"""

from flcs_server.bench.compare import PSNR_RANGE, Span
from flcs_server.bench.search import Search

MIN_POINTS = 4
MAX_GAP_DB = 2.2  # between neighbouring points, so that a straight line joins them well
_MARGIN_DB = 0.35  # the ends aim this far outside the range
_MAX_POINTS = 12


class Sweep(Search):
    def cover(self, span: Span = PSNR_RANGE) -> None:
        """Add points until they span `span`, or as wide a range next to it if the codec cannot reach it."""
        limit = len(self._points) + _MAX_POINTS
        while len(self._points) < limit and (rank := self._next(span)) is not None:
            self.add(self._codec.settings[rank])

    def bracket(self, psnr: float) -> None:
        """Add points until there is one on each side of `psnr`, or the codec can go no further."""
        if not self._points:
            self.add(self._codec.settings[self._find(psnr, 0, self._top)])
        while self.points[-1].psnr < psnr and (rank := max(self._points)) < self._top:
            self.add(self._codec.settings[self._find(psnr + _MARGIN_DB, rank + 1, self._top)])
        while self.points[0].psnr > psnr and (rank := min(self._points)) > 0:
            self.add(self._codec.settings[self._find(psnr - _MARGIN_DB, 0, rank - 1)])

    def _next(self, span: Span) -> int | None:
        low, high = self._within_reach(span)
        ranks = sorted(self._points)
        psnrs = [self._points[rank].psnr for rank in ranks]
        if not ranks:
            return self._find(low + 0.3 * (high - low), 0, self._top)
        if max(psnrs) < high and ranks[-1] < self._top:
            inner = high - 0.3 * (high - low)
            target = inner if len(ranks) == 1 and psnrs[0] < inner - 0.6 else high + _MARGIN_DB
            return self._find(target, ranks[-1] + 1, self._top)
        if min(psnrs) > low and ranks[0] > 0:
            return self._find(low - _MARGIN_DB, 0, ranks[0] - 1)
        gaps = [
            (psnrs[i + 1] - psnrs[i], i)
            for i in range(len(ranks) - 1)
            if ranks[i + 1] - ranks[i] > 1 and psnrs[i + 1] > low and psnrs[i] < high
        ]
        if gaps and (len(ranks) < MIN_POINTS or max(gaps)[0] > MAX_GAP_DB):
            i = max(gaps)[1]
            return self._find((psnrs[i] + psnrs[i + 1]) / 2, ranks[i] + 1, ranks[i + 1] - 1)
        if len(ranks) < MIN_POINTS:  # the settings are too far apart, or PSNR does not follow them
            free = (rank for rank in range(self._top + 1) if rank not in self._points)
            return min(free, key=lambda rank: abs(rank - ranks[0]), default=None)
        return None

    def _within_reach(self, span: Span) -> Span:
        low, high = span
        if 0 in self._points and (coarsest := self._points[0].psnr) > high - 2:
            return coarsest, coarsest + high - low
        if self._top in self._points and (finest := self._points[self._top].psnr) < low + 2:
            return finest - (high - low), finest
        return span

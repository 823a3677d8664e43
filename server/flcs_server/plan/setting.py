"""Finds a codec's setting for a link in few passes over the clip, along lines through the earlier ones.

A rank is a place in `codec.settings`, so PSNR and bytes rise with it.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from flcs_server.plan.curve import Curve, Reading
from flcs_server.plan.links import Link, Load

_CLOSE_DB = 0.15
_NEARLY = 0.999  # so that rounding never overfills a link
# Usual slopes. They set only the second guess, and so the time that a search takes.
_DB_A_RANK = {"x265-444": 0.58}
_USUAL_DB_A_RANK = 0.19
_LOG_BYTES_A_DB = 0.24


def find_setting(curve: Curve, link: Link) -> tuple[Reading, bool]:
    """The setting nearest the wanted quality, and whether the link is too full for that.

    If so, it is the finest at which the wanted frames fit, unless that is under the least quality.
    """
    settings, wanted = curve.codec.settings, link.constants["psnr"]

    def excess(reading: Reading) -> float:
        return math.log(link.fill(curve.load(reading.setting, link), link["frames_a_day"]))

    if not curve.readings:
        curve.at(settings[len(settings) // 3])
    while True:
        near = min(curve.readings.values(), key=lambda reading: abs(reading.psnr - wanted))
        if abs(near.psnr - wanted) < _CLOSE_DB and excess(near) <= 0:
            return near, False
        good, least = (rank_for(curve, psnr) for psnr in (wanted, link.constants["least_psnr"]))
        fitting = math.floor(_crossing(curve, excess, _LOG_BYTES_A_DB))
        rank = min(good, max(fitting, least))
        # An estimate must not deny a codec a finer setting, so the next is seen not to fit.
        needed = [rank, rank + 1] if rank == fitting < good else [rank]
        if not (new := [settings[at] for at in needed if settings[at] not in curve.readings]):
            reading = curve.at(settings[rank])
            return reading, rank < good or excess(reading) > 0
        curve.at(new[0])


def fill_gap(curve: Curve, link: Link, reading: Reading, full: bool) -> tuple[Reading, Load]:
    """A codec whose settings lie far apart can take turns with two, to fill the link or meet the quality."""
    settings, wanted = curve.codec.settings, link.constants["psnr"]
    load = curve.load(reading.setting, link)
    miss, fill = wanted - reading.psnr, link.fill(load, link["frames_a_day"])
    rank = settings.index(reading.setting) + (1 if miss > 0 else -1)
    if fill >= 1 or not 0 <= rank < len(settings) or (abs(miss) < _CLOSE_DB and not full):
        return reading, load
    other, other_load = curve.at(settings[rank]), curve.load(settings[rank], link)
    if (other.psnr - reading.psnr) * miss <= 0:
        return reading, load
    share = min(miss / (other.psnr - reading.psnr), 1)
    if (other_fill := link.fill(other_load, link["frames_a_day"])) > 1:
        share = min(share, _NEARLY * (1 - fill) / (other_fill - fill))

    def mixed(one: float, two: float) -> float:
        return one + share * (two - one)

    both = replace(reading, bytes=mixed(reading.bytes, other.bytes), psnr=mixed(reading.psnr, other.psnr))
    return both, Load(*map(mixed, load, other_load))


def rank_for(curve: Curve, psnr: float) -> int:
    """The rank that the readings so far put nearest this quality."""
    rank = round(_crossing(curve, lambda reading: reading.psnr - psnr, 1))
    return min(max(rank, 0), len(curve.codec.settings) - 1)


def _crossing(curve: Curve, value: Callable[[Reading], float], rise_a_db: float) -> float:
    """The rank at which a value that rises with it would pass zero."""
    points = sorted((curve.codec.settings.index(at), value(found)) for at, found in curve.readings.items())
    last = max((n for n, (_, height) in enumerate(points) if height <= 0), default=-1)
    rank, height = points[max(last, 0)]
    slope = rise_a_db * _DB_A_RANK.get(curve.codec.name, _USUAL_DB_A_RANK)
    if len(points) > 1:
        start = min(max(last, 0), len(points) - 2)
        (low, below), (high, above) = points[start : start + 2]
        measured = (above - below) / (high - low)
        slope = measured if start == last else max(measured, slope / 4)
    return rank - height / slope

"""Chooses each codec's setting for each link, and works out what follows from it."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from flcs_model.model import Model
from flcs_server.bench.codec import FLCS, Codec
from flcs_server.bench.ours import Flcs
from flcs_server.bench.run import PEERS, one_thread
from flcs_server.plan import board
from flcs_server.plan.clips import Clips
from flcs_server.plan.curve import Curve, Reading
from flcs_server.plan.links import Link
from flcs_shared.images import Size

log = logging.getLogger(__name__)

DAYS_A_MONTH = 30
_PEERS = {"jpeg": PEERS["jpeg"], "avif": PEERS["avif"], "x265": PEERS["x265-444"]}


@dataclass(frozen=True)
class Choice:
    """One codec on one link."""

    setting: int
    frames_a_day: float
    psnr: float
    frame_bytes: float
    encode_ms: float
    daily_bytes: float
    monthly_cost: float
    estimated_battery_days: float
    link_full: bool


@dataclass(frozen=True)
class LinkPlan:
    width: int
    height: int
    frames_measured: int
    seconds_apart: float | None  # of the frames that were measured
    seconds_apart_planned: float
    node_options: str
    codecs: dict[str, Choice]


def plan(
    folder: Path, model: Model, links: Sequence[Link], *, frames: int, size: Size | None = None
) -> dict[str, LinkPlan]:
    """Measure up to `frames` of the folder's images for each link."""
    clips, plans = Clips(folder, frames, size), {}
    codecs: dict[str, Codec] = {FLCS: Flcs(model), **_PEERS}
    curve = cache(lambda name, clip, key_interval: Curve(codecs[name], clip, key_interval))
    for link in links:
        interval = link.interval(link["frames_a_day"])
        clip = clips.get(interval, int(link["width"]))
        log.info("Planning %s on %d frames of %dx%d.", link.name, len(clip.frames), *clip.size)
        with one_thread():
            choices = {name: choose(curve(name, clip, link.key_interval), link) for name in codecs}
        ours, (width, height) = choices[FLCS], clip.size
        options = f"--size {width}x{height} --quality {ours.setting} {link.schedule(ours.frames_a_day)} "
        options = (options + link.options()).strip()
        plans[link.name] = LinkPlan(width, height, len(clip.frames), clip.gap, interval, options, choices)
    return plans


def choose(curve: Curve, link: Link) -> Choice:
    """The wanted frames at the wanted quality. A full link gives up quality first, and then frames."""
    constants, wanted = link.constants, link["frames_a_day"]
    reading = curve.nearest(constants["psnr"])
    if full := wanted * curve.load(reading.setting, link).share > 1:
        reading = _squeezed(curve, link, reading)
    load = curve.load(reading.setting, link)
    frames = wanted / max(wanted * load.share, 1)
    return Choice(
        setting=reading.setting,
        frames_a_day=frames,
        psnr=reading.psnr,
        frame_bytes=reading.bytes,
        encode_ms=1000 * reading.encode_seconds,
        daily_bytes=frames * load.bytes,
        monthly_cost=link["monthly_fee"] + DAYS_A_MONTH * frames * load.price,
        estimated_battery_days=board.battery_days(constants, frames, reading.encode_seconds, load),
        link_full=full,
    )


def _squeezed(curve: Curve, link: Link, too_fine: Reading) -> Reading:
    """The finest setting at which the wanted frames fit, unless that is under the least quality."""
    coarser = curve.codec.settings[: curve.codec.settings.index(too_fine.setting)]
    fitting = bisect_right(coarser, 1.0, key=lambda at: link["frames_a_day"] * curve.load(at, link).share)
    least = min(link.constants["least_psnr"], link.constants["psnr"])
    if not fitting:
        return curve.nearest(least)
    best = curve.at(coarser[fitting - 1])
    return best if best.psnr >= least else max(best, curve.nearest(least), key=lambda reading: reading.psnr)

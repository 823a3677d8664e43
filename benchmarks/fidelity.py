"""Does flcs keep what matters about the plants? Prints JSON, a part for each site.

traits  Mean absolute error in GCC and in canopy cover (percentage points).
spots   A brown disc, 8 pixels wide, is painted on a leaf for three frames and then removed; each place has a
        frame and a run of its own. `kept` is the share of its mean colour difference that shows in its first
        frame, and `left` the share that still shows in the first frame without it. Both are taken against the
        reconstruction of the same frame in a run with no spot.
drift   The clip plays back and forth. The same frames are scored in each forward pass, and `drift_db` is the
        last pass's mean PSNR minus the first's.
"""

import copy
import json
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import cv2
import numpy as np
import sites

from flcs_model.load import load_model
from flcs_model.metrics import psnr
from flcs_model.model import Model
from flcs_server.bench.codec import load_clip
from flcs_server.bench.sweep import score
from flcs_server.crop.traits import canopy_mask
from flcs_shared.codec.encoder import DEFAULT_QUALITY, Encoder
from flcs_shared.codec.unpack import Measurements, Unpacker
from flcs_shared.images.resize import Rgb
from flcs_shared.terminal import console

BROWN = (125, 80, 40)
SPOT_WIDTH, SPOT_FRAMES = 8, 3
_OFFSETS = np.arange(SPOT_WIDTH) - (SPOT_WIDTH - 1) / 2
DISC = np.hypot(_OFFSETS[:, None], _OFFSETS) <= SPOT_WIDTH / 2
DRIFT_FRAMES = 16  # in a row, since the encoder may spend more on every few frames


class Chain:
    """A node and the server's unpacker, in step."""

    def __init__(self, model: Model, quality: int) -> None:
        self._model, self._quality = model, quality
        self._encoder, self._unpacker = Encoder(model.sampler, quality=quality), Unpacker(model.sampler)

    def send(self, frame: Rgb) -> Measurements:
        coded = self._encoder.encode(frame)
        return self._unpacker.unpack(coded.body, key=coded.key)

    def see(self, frame: Rgb) -> Rgb:
        return self._model.reconstruct([self.send(frame)])[0]

    def fork(self) -> "Chain":
        twin, sampler = copy.copy(self), self._model.sampler
        self._encoder.save(state := {})
        twin._encoder = Encoder(sampler, quality=self._quality, state=state)
        twin._unpacker = copy.deepcopy(self._unpacker, {id(sampler): sampler})
        return twin


def leaf_place(frame: Rgb, rng: np.random.Generator) -> tuple[slice, slice] | None:
    """A random square that is all plant, if there is one."""
    square = np.ones((SPOT_WIDTH, SPOT_WIDTH), np.uint8)
    plants = canopy_mask(frame).astype(np.uint8)
    corners = np.argwhere(cv2.erode(plants, square, anchor=(0, 0), borderValue=0))
    if not len(corners):
        return None
    top, left = rng.choice(corners).tolist()
    return slice(top, top + SPOT_WIDTH), slice(left, left + SPOT_WIDTH)


def paint(frame: Rgb, place: tuple[slice, slice]) -> Rgb:
    painted = frame.copy()
    painted[place][DISC] = BROWN
    return painted


def spot_colour(frame: Rgb, place: tuple[slice, slice]) -> np.ndarray:
    return frame[place][DISC].mean(axis=0)


def traits_and_spots(model: Model, frames: Sequence[Rgb], quality: int, count: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    starts = rng.integers(1, max(2, len(frames) - SPOT_FRAMES), count if len(frames) > SPOT_FRAMES + 1 else 0)
    chain, decoded, trials = Chain(model, quality), [], []
    for index, frame in enumerate(console.progress(frames, "Traits and spots")):
        for _ in range(np.count_nonzero(starts == index)):
            if place := leaf_place(frame, rng):
                spotted = chain.fork()
                shown = spot_colour(spotted.see(paint(frame, place)), place)
                for later in frames[index + 1 : index + SPOT_FRAMES]:
                    spotted.send(paint(later, place))
                after = spot_colour(spotted.see(frames[index + SPOT_FRAMES]), place)
                trials.append((index, place, shown, after))
        decoded.append(chain.see(frame))

    spots = []
    for index, place, shown, after in trials:
        change = BROWN - spot_colour(frames[index], place)
        kept = (shown - spot_colour(decoded[index], place)) @ change / (change @ change)
        left = (after - spot_colour(decoded[index + SPOT_FRAMES], place)) @ change / (change @ change)
        where = {"frame": index, "x": place[1].start, "y": place[0].start}
        spots.append({**where, "kept": round(kept, 3), "left": round(left, 3)})
    scores = [score(*pair) for pair in zip(frames, decoded, strict=True)]
    return {
        "traits": {
            "psnr": fmean(s.psnr for s in scores),
            "gcc_error": fmean(s.gcc_error for s in scores),
            "cover_error": fmean(s.cover_error for s in scores),
        },
        "spots": {
            "count": len(spots),
            "least_kept": min((spot["kept"] for spot in spots), default=None),
            "mean_kept": fmean(spot["kept"] for spot in spots) if spots else None,
            "most_left": max((abs(spot["left"]) for spot in spots), default=None),
            "places": spots,
        },
    }


def drift(model: Model, frames: Sequence[Rgb], quality: int, total: int) -> dict[str, Any]:
    cycle = [*range(len(frames)), *range(len(frames) - 2, 0, -1)]
    scored = range(len(frames))[len(frames) // 3 :][:DRIFT_FRAMES]  # well clear of the first key frame
    chain, psnrs = Chain(model, quality), []
    for step in console.progress(range(total), "Drift"):
        frame = frames[cycle[step % len(cycle)]]
        if step % len(cycle) in scored:
            psnrs.append(psnr(frame, chain.see(frame)))
        else:
            chain.send(frame)
    ends = range(len(scored), len(psnrs) + 1, len(scored))
    passes = [fmean(psnrs[end - len(scored) : end]) for end in ends]
    return {
        "frames": total,
        "psnr_by_pass": passes,
        "drift_db": passes[-1] - passes[0] if len(passes) > 1 else None,
        "spread_db": max(passes) - min(passes) if len(passes) > 1 else None,
    }


def main() -> None:
    parser = sites.parser(__doc__)
    parser.add_argument("--quality", type=int, default=DEFAULT_QUALITY)
    parser.add_argument("--frames", type=int, default=96, help="of each clip")
    parser.add_argument("--spots", type=int, default=20)
    parser.add_argument("--drift", type=int, default=1000, help="frames to play; 0 leaves it out")
    options = parser.parse_args()
    model, report = load_model(options.model), {}
    for name, folder in sites.site_folders(options).items():
        frames = load_clip(folder / "test", options.size, options.frames)
        report[name] = traits_and_spots(model, frames, options.quality, options.spots)
        if options.drift:
            report[name]["drift"] = drift(model, frames, options.quality, options.drift)
    print(json.dumps({"model": model.id, "quality": options.quality, "sites": report}, indent=1))


if __name__ == "__main__":
    console.run(main)

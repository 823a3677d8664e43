"""Images to frame bodies: key frames, quality, and fitting a byte limit."""

import math
from dataclasses import dataclass

import numpy as np

from flcs_edge.snapshot import Snapshot
from flcs_shared.body import (
    LEVELS,
    MAX_BODY_BYTES,
    MAX_KEY_INTERVAL,
    SLICE_SIDE,
    Body,
    FrameFormat,
    Quantiser,
    Slice,
)
from flcs_shared.errors import FrameTooLargeError, InputError
from flcs_shared.layout import Pixels
from flcs_shared.quantise import Chooser
from flcs_shared.rate import DEFAULT_KEY_INTERVAL, DEFAULT_QUALITY, quantiser_for
from flcs_shared.sampler import FieldSampler, Sampler
from flcs_shared.slices import STEPS, SliceState, tile_pixels, walk_slice
from flcs_shared.tiles import pack_tiles
from flcs_shared.transform import Picture

__all__ = ["DEFAULT_QUALITY", "CodedFrame", "Encoder"]

_MOST_BYTES_A_PIXEL = 4  # noise at the finest quantiser takes under half of this
_GUESSES = 3  # trials before the search for a byte limit turns to bisection
_SPARE_STATES = 4  # up to this many slices, a trial's states are kept beside the old ones


@dataclass(frozen=True)
class CodedFrame:
    key: bool
    body: bytes


class Encoder:
    """Codes one camera's frames in order. A field sampler predicts each from those before."""

    def __init__(
        self,
        sampler: Sampler,
        *,
        quality: int = DEFAULT_QUALITY,
        key_interval: int = DEFAULT_KEY_INTERVAL,
        state: bytes | None = None,
        slice_side: int = SLICE_SIDE,
    ) -> None:
        if not 1 <= quality <= 100:
            raise InputError(f"quality must be 1 to 100, not {quality}")
        if not 1 <= key_interval <= MAX_KEY_INTERVAL:
            raise InputError(f"the key-frame interval must be 1 to {MAX_KEY_INTERVAL}, not {key_interval}")
        self._sampler, self._quality = sampler, quality
        self._key_interval, self._slice_side = key_interval, slice_side
        self._past = Snapshot.from_bytes(state, sampler.id) if state else None
        # Once it has freed a block this large, glibc keeps freed memory (mallopt(3), M_MMAP_THRESHOLD).
        # Otherwise it faults a slice's arrays in again for every frame, which costs a tenth of the time.
        bytes(12 << 20)

    def state(self) -> bytes:
        """All that a new Encoder needs to carry on as this one would."""
        return self._past.to_bytes() if self._past else b""

    def encode(self, image: Pixels, *, key: bool = False, max_bytes: int | None = None) -> CodedFrame:
        """Code RGB pixels [height, width, 3]. A frame that cannot fit `max_bytes` changes nothing."""
        form, past = self._format(image), self._past
        if key or (past and (past.format != form or past.age >= self._key_interval)):
            past = None
        age = past.age if past else 0
        quantiser = quantiser_for(self._quality, age)
        body = states = None
        predicts = isinstance(self._sampler, FieldSampler)
        most = _MOST_BYTES_A_PIXEL * form.width * form.height if predicts else math.inf
        if max_bytes is not None and max_bytes < most:
            quantiser, body, states = self._fit(image, form, past, quantiser, min(max_bytes, MAX_BODY_BYTES))
        if body is None or states is None:
            # Old states are replaced one by one, so a large frame never holds two sets.
            self._past = None
            states = past.states if past else []
            body = self._code(image, form, past, quantiser, states)
        self._past = Snapshot(form, age + 1, states) if predicts else None
        return CodedFrame(past is None, body)

    def _format(self, image: Pixels) -> FrameFormat:
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3:
            raise InputError(f"a frame must be 8-bit RGB, not {image.dtype} of shape {image.shape}")
        return FrameFormat.of(self._sampler.id, image.shape[1], image.shape[0], self._slice_side)

    def _fit(
        self, image: Pixels, form: FrameFormat, past: Snapshot | None, wanted: Quantiser, limit: int
    ) -> tuple[Quantiser, bytes, list[SliceState] | None]:
        """The wanted quantiser if its body is within the limit, else one that nearly fills it."""
        low, high, level = (
            wanted.level,
            LEVELS,
            wanted.level,
        )  # below low fails, and high fits or is past the end
        best, trials = None, 0
        while low < high:
            quantiser = Quantiser(level, wanted.emphasis)
            states: list[SliceState] | None = [] if len(form.tiles) <= _SPARE_STATES else None
            body = self._code(image, form, past, quantiser, states)
            if len(body) <= limit:
                best, high = (quantiser, body, states), level
            else:
                low = level + 1
            if 0.96 * limit <= len(body) <= limit:
                break
            trials += 1
            guess = level + round(
                13 * math.log2(len(body) / max(limit, 1))
            )  # bytes halve about every 13 levels
            level = min(max(guess, low), high - 1) if trials <= _GUESSES else (low + high) // 2
        if best is None:
            raise FrameTooLargeError(
                f"the frame needs {len(body)} bytes even at its coarsest, and only {max(limit, 0)} are "
                "allowed; raise --max-bytes or the budget, or lower --size"
            )
        return best

    def _code(
        self,
        image: Pixels,
        form: FrameFormat,
        past: Snapshot | None,
        quantiser: Quantiser,
        states: list[SliceState] | None,
    ) -> bytes:
        """Code every slice, and put the new states into `states` if it is given."""
        slices = []
        for index, tile in enumerate(form.tiles):
            picture, step = Picture(tile_pixels(image, tile)), float(STEPS[quantiser.level])
            if not isinstance(self._sampler, FieldSampler):
                check, data = pack_tiles(self._sampler.measure(picture), step)
                slices.append(Slice(index, True, quantiser, check, data))
                continue
            chooser = Chooser(self._sampler, picture, step)
            before = past.states[index] if past else None
            state = walk_slice(self._sampler, tile.grid, before, quantiser, chooser)[0]
            slices.append(Slice(index, past is None, quantiser, state.checksum(), chooser.writer.finish()))
            if states is not None:
                states[index : index + 1] = [state]
        return Body(None if past else form, slices).to_bytes()

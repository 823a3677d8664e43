"""Frame bodies back to measurements, exactly as the node decoded them."""

import zlib
from dataclasses import dataclass

import numpy as np

from flcs_shared.codec.body import Body, FrameFormat, Slice, Tile, read_format
from flcs_shared.codec.entropy import EntropyReader
from flcs_shared.codec.layout import LIMIT, Floats, Ints, Shorts
from flcs_shared.codec.motion import LIGHT_CLASSES, MAX_LIGHT, Round
from flcs_shared.codec.predict import BACKGROUND_UNIT, BandPrediction, Coded, Predictor
from flcs_shared.codec.sampler import FieldSampler, Sampler
from flcs_shared.codec.slices import STEPS, SliceState, walk_slice
from flcs_shared.codec.state import CodecState
from flcs_shared.codec.tiles import tile_count, unpack_tiles
from flcs_shared.errors import ChainError, ModelError, PacketError


@dataclass(frozen=True)
class DecodedSlice:
    """What the Solver is given of one slice. Arrays are [row, block] or [block]."""

    y: Shorts
    coded: Shorts  # the part of y that this frame's bits added to the prediction
    bg_delta: Shorts  # the background (a running mean of the frames so far), less y
    step: Floats
    mean_activity: Shorts  # how busy each block has been of late
    alone: bool

    @classmethod
    def of(cls, state: SliceState, predictor: Predictor, *, alone: bool) -> "DecodedSlice":
        coded = np.zeros_like(state.last)
        step = STEPS[state.history[2]]
        for part in predictor.coded:
            coded[part.rows, part.blocks] = (part.values * step[part.blocks]).clip(-LIMIT, LIMIT)
        return cls(
            state.last, coded, state.bg_delta * np.int16(BACKGROUND_UNIT), step, state.history[1], alone
        )

    @classmethod
    def lone(cls, y: Shorts, step: float) -> "DecodedSlice":
        """With no past. For the paper preset, y is [row, tile] and counts steps."""
        none = np.zeros_like(y)
        return cls(y, y, none, np.full(y.shape[1], step, np.float32), none[0], alone=True)


@dataclass(frozen=True)
class Measurements:
    """A frame's measurements, with all that its reconstruction needs of earlier frames."""

    format: FrameFormat
    slices: list[DecodedSlice]  # one for each of the format's tiles

    @property
    def width(self) -> int:
        return self.format.width

    @property
    def height(self) -> int:
        return self.format.height

    @property
    def checksum(self) -> int:
        checksum = 0
        for piece in self.slices:
            checksum = zlib.crc32(piece.y.data, checksum)
        return checksum


class Unpacker:
    """Decodes one stream's frames in order. A frame that fails leaves it as it was."""

    def __init__(self, sampler: Sampler, state: CodecState | None = None) -> None:
        self._sampler = sampler
        self.state = state
        """What the next frame is predicted from. Another Unpacker can go on from it."""

    def unpack(self, body: bytes, *, key: bool) -> Measurements:
        parsed = Body.from_bytes(body)
        past = None if key else self.state
        form = read_format(body) if key else past and past.format
        if not form or parsed.format not in (None, form):
            raise ChainError("a predicted frame came without its key frame; frames resume at the next one")
        if form.sampler_id != self._sampler.id:
            raise ModelError(
                f"the frame was made with sampler {form.sampler_id}, not this model's {self._sampler.id}; "
                "give the model that the node's sampler was exported from as `model`",
                "model",
            )
        if len(parsed.slices) != len(form.tiles) or (key and not all(p.alone for p in parsed.slices)):
            raise PacketError("the frame's slices do not match its format")
        decoded = [self._slice(part, form.tiles[part.index], past) for part in parsed.slices]
        self.state = CodecState(form, past.age + 1 if past else 1, [state for state, _ in decoded if state])
        return Measurements(form, [piece for _, piece in decoded])

    def _slice(
        self, part: Slice, tile: Tile, past: CodecState | None
    ) -> tuple[SliceState | None, DecodedSlice]:
        if not isinstance(self._sampler, FieldSampler):
            y = unpack_tiles(part.check, part.data, (tile_count(tile.grid), self._sampler.rows))
            return None, DecodedSlice.lone(y.T.copy(), float(STEPS[part.quantiser.level]))
        before = past.states[part.index] if past and not part.alone else None
        try:
            coder = SliceReader(self._sampler, part.data)
            state, predictor = walk_slice(self._sampler, tile.grid, before, part.quantiser, coder)
            if state.checksum() != part.check:
                raise PacketError("the frame decodes to the wrong checksum")
        except PacketError as error:
            if part.alone:
                raise
            raise ChainError(
                f"{error}: it is damaged, or an earlier frame is missing; frames resume at the next key frame"
            ) from error
        return state, DecodedSlice.of(state, predictor, alone=part.alone)


class SliceReader:
    """The server's side of `slices.SliceCoder`."""

    def __init__(self, sampler: FieldSampler, data: bytes) -> None:
        self._sampler = sampler
        self._reader = EntropyReader(sampler.tables, data)

    def light(self, last: Shorts) -> Ints:
        light = self._reader.values(LIGHT_CLASSES).reshape(3, 4)
        if np.abs(light).max() > MAX_LIGHT:
            raise PacketError("the frame's light is out of range")
        return light

    def look(self, last: Floats, luma: Floats) -> None:
        """Only the node needs to see the last frame, to search it."""

    def vectors(self, lattice: Round) -> Ints:
        moved = np.flatnonzero(self._reader.flags(self._sampler.flag_classes[lattice.flag_context]))
        classes = self._sampler.vector_classes[lattice.vector_context[:, moved]]
        vectors = np.zeros_like(lattice.expected)
        vectors[:, moved] = lattice.expected[:, moved] + self._reader.values(classes)
        return vectors

    def band(self, predicted: BandPrediction) -> Coded:
        some = np.flatnonzero(self._reader.flags(predicted.flag_classes))
        values = self._reader.values(predicted.classes(some), filled=True)
        lines, rows = np.nonzero(values)
        return Coded(rows, some[lines], values[lines, rows].astype(np.float32))

"""Frame bodies back to measurements, exactly as the node decoded them."""

import zlib
from dataclasses import dataclass, replace

import numpy as np

from flcs_shared.codec.body import Body, FrameFormat, Slice, Tile, read_format
from flcs_shared.codec.entropy import EntropyReader
from flcs_shared.codec.layout import LIMIT, ROWS, Floats, Ints, Shorts
from flcs_shared.codec.motion import LIGHT_CLASSES, MAX_LIGHT, Round
from flcs_shared.codec.predict import BACKGROUND_UNIT, BandPrediction, Coded, Predictor
from flcs_shared.codec.sampler import FieldSampler, PaperSampler, Sampler
from flcs_shared.codec.slices import STEPS, SliceState, walk_slice
from flcs_shared.codec.tiles import tile_count, unpack_tiles
from flcs_shared.errors import ChainError, ModelError, PacketError


@dataclass(frozen=True)
class DecodedSlice:
    """What the Solver is given of one slice. Arrays are [row, block] or [block]."""

    y: Shorts
    coded: Shorts  # the part of y that this frame's bits added to the prediction
    bg_delta: Shorts  # the running mean of the frames so far, less y
    step: Floats
    mean_activity: Shorts  # how busy each block has been of late
    alone: bool
    lost: bool = False  # the slice did not arrive, and this is the last picture of it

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
    def lone(cls, y: Shorts, step: float, *, lost: bool = False) -> "DecodedSlice":
        """With no past. For the paper preset, y is [row, tile] and counts steps."""
        none = np.zeros_like(y)
        return cls(y, y, none, np.full(y.shape[1], step, np.float32), none[0], alone=True, lost=lost)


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

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._last: Measurements | None = None
        self._states: list[SliceState | None] = []  # None where a slice's chain is broken

    def past(self) -> tuple[FrameFormat, list[SliceState]] | None:
        """What `resume` takes, if every slice has a state to go on from."""
        states = [state for state in self._states if state is not None]
        return (self._last.format, states) if self._last and len(states) == len(self._states) else None

    def resume(self, form: FrameFormat, states: list[SliceState]) -> None:
        """Go on from an earlier Unpacker. There is no last picture, so the next frame needs every slice."""
        self._last, self._states = Measurements(form, []), list(states)

    def unpack(self, body: bytes, *, key: bool) -> Measurements:
        """A slice that the body leaves out keeps its last picture until it is next coded alone."""
        parsed = Body.from_bytes(body)
        form = read_format(body) if key else parsed.format or (self._last.format if self._last else None)
        if form is None:
            raise ChainError("a predicted frame came without its key frame; frames resume at the next one")
        if form.sampler_id != self._sampler.id:
            raise ModelError(
                f"the frame was made with sampler {form.sampler_id}, not this model's {self._sampler.id}; "
                "give the model that the node's sampler was exported from with --model"
            )
        if parsed.slices[-1].index >= len(form.tiles) or (key and not all(p.alone for p in parsed.slices)):
            raise PacketError("the frame's slices do not match its format")
        earlier = self._last.slices if not key and self._last and self._last.format == form else None
        states: list[SliceState | None] = [None] * len(form.tiles)
        slices: dict[int, DecodedSlice] = {}
        for part in parsed.slices:
            before = self._states[part.index] if earlier is not None and not part.alone else None
            if part.alone or before is not None:
                tile = form.tiles[part.index]
                states[part.index], slices[part.index] = self._slice(part, tile, before)
        if earlier == [] and len(slices) < len(form.tiles):
            raise ChainError("the frame leaves out a slice, so it must be unpacked from its key frame")
        held = [
            slices.get(index) or (replace(earlier[index], lost=True) if earlier else self._blank(tile))
            for index, tile in enumerate(form.tiles)
        ]
        measurements = Measurements(form, held)
        if not parsed.aside:
            self._last, self._states = measurements, states
        return measurements

    def _slice(
        self, part: Slice, tile: Tile, before: SliceState | None
    ) -> tuple[SliceState | None, DecodedSlice]:
        if isinstance(self._sampler, PaperSampler):
            y = unpack_tiles(part.check, part.data, (tile_count(tile.grid), len(self._sampler.lengths)))
            return None, DecodedSlice.lone(y.T.copy(), float(STEPS[part.quantiser.level]))
        assert isinstance(self._sampler, FieldSampler)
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

    def _blank(self, tile: Tile) -> DecodedSlice:
        shape = ROWS, tile.grid[0] * tile.grid[1]
        if isinstance(self._sampler, PaperSampler):
            shape = len(self._sampler.lengths), tile_count(tile.grid)
        return DecodedSlice.lone(np.zeros(shape, np.int16), float(STEPS[96]), lost=True)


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

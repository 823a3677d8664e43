"""A frame's body: a short header, then slices that each decode without the others.

byte      version (high four bits); bit 0: the format follows; bits 1 to 3 are reserved
[format]  sampler id (8), width (2), height (2), slices down (1), slices across (1)
slices    varint (index << 3 | new quantiser << 2 | alone << 1 | last), [level, emphasis],
          [varint length unless last], check (2), coded data
"""

import math
import struct
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING

from flcs_shared.errors import InputError, PacketError
from flcs_shared.wire.varint import ByteReader, varint

if TYPE_CHECKING:
    from flcs_shared.images.resize import Rgb

BODY_VERSION = 1
MIN_SIDE = 64
MAX_SIDE = 8192
MAX_PIXELS = 17_000_000
MAX_BODY_BYTES = 40 << 20
MAX_KEY_INTERVAL = 4096
MAX_SLICE_BLOCKS = 2048
MAX_SLICES = 256
SLICE_SIDE = 44  # blocks: near the size of the caches, whatever the size of the frame
LEVELS = 160

_BLOCK = 16
_FORMAT = struct.Struct(">8sHHBB")
SIZES = f"sides of {MIN_SIDE} to {MAX_SIDE} and at most {MAX_PIXELS:,} pixels"


def is_frame_size(width: int, height: int) -> bool:
    return MIN_SIDE <= width <= MAX_SIDE and MIN_SIDE <= height <= MAX_SIDE and width * height <= MAX_PIXELS


def check_size(size: tuple[int, int] | None) -> None:
    """Raise InputError for a (width, height) that no frame may have. None stands for the default."""
    if size and not is_frame_size(*size):
        raise InputError(f"Frames cannot be {size[0]}x{size[1]}. Give a `size` with {SIZES}.", "size")


@dataclass(frozen=True)
class Tile:
    """The rectangle of blocks that a slice covers."""

    top: int
    left: int
    grid: tuple[int, int]

    @property
    def pixels(self) -> tuple[slice, slice]:
        return (
            slice(self.top * _BLOCK, (self.top + self.grid[0]) * _BLOCK),
            slice(self.left * _BLOCK, (self.left + self.grid[1]) * _BLOCK),
        )

    def paste(self, pixels: "Rgb", image: "Rgb") -> None:
        """Put the tile's pixels into the frame, less any padding."""
        place = image[self.pixels]
        place[:] = pixels[: place.shape[0], : place.shape[1]]


@dataclass(frozen=True)
class FrameFormat:
    """What a key frame states and the frames after it share."""

    sampler_id: str
    width: int
    height: int
    slices: tuple[int, int]  # down, across

    @classmethod
    def of(cls, sampler_id: str, width: int, height: int, slice_side: int = SLICE_SIDE) -> "FrameFormat":
        """The format with the fewest slices of at most `slice_side` blocks each way."""
        down, across = (math.ceil(side / _BLOCK / slice_side) for side in (height, width))
        check_size((width, height))
        return cls(sampler_id, width, height, (down, across))

    @property
    def grid(self) -> tuple[int, int]:
        return -(-self.height // _BLOCK), -(-self.width // _BLOCK)

    @cached_property
    def tiles(self) -> list[Tile]:
        downs, acrosses = (
            [blocks * part // parts for part in range(parts + 1)]
            for blocks, parts in zip(self.grid, self.slices, strict=True)
        )
        return [
            Tile(top, left, (bottom - top, right - left))
            for top, bottom in pairwise(downs)
            for left, right in pairwise(acrosses)
        ]

    def fault(self) -> str | None:
        """Why no frame may have this format, if so."""
        if not is_frame_size(self.width, self.height):
            return f"a {self.width}x{self.height} frame, but frames have {SIZES}"
        fits = all(0 < parts <= blocks for parts, blocks in zip(self.slices, self.grid, strict=True))
        if not fits or self.slices[0] * self.slices[1] > MAX_SLICES:
            return f"{self.slices[0]} by {self.slices[1]} slices in a {self.width}x{self.height} frame"
        if max(tile.grid[0] * tile.grid[1] for tile in self.tiles) > MAX_SLICE_BLOCKS:
            return f"a slice of more than {MAX_SLICE_BLOCKS} blocks"
        return None


@dataclass(frozen=True)
class Quantiser:
    level: int  # the step of a busy block: it doubles every 16 levels
    emphasis: int  # how many levels finer the step of a block is that has stayed still


@dataclass(frozen=True)
class Slice:
    index: int
    alone: bool  # coded without earlier frames
    quantiser: Quantiser
    check: int  # 16 bits of the checksum of the decoded slice
    data: bytes


@dataclass(frozen=True)
class Body:
    format: FrameFormat | None
    slices: list[Slice]  # one for each of the format's tiles, in their order

    def to_bytes(self) -> bytes:
        parts = [bytes([BODY_VERSION << 4 | (self.format is not None)])]
        if form := self.format:
            parts.append(_FORMAT.pack(bytes.fromhex(form.sampler_id), form.width, form.height, *form.slices))
        quantiser = None
        for part in self.slices:
            new, last, quantiser = part.quantiser != quantiser, part is self.slices[-1], part.quantiser
            parts.append(varint(part.index << 3 | new << 2 | part.alone << 1 | last))
            parts.append(bytes([quantiser.level, quantiser.emphasis]) if new else b"")
            parts += [b"" if last else varint(len(part.data)), part.check.to_bytes(2), part.data]
        return b"".join(parts)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Body":
        cursor = ByteReader(data)
        form = _read_header(cursor)
        slices: list[Slice] = []
        quantiser, last = None, False
        while not last:
            index, flags = divmod(cursor.varint(), 8)
            if index >= MAX_SLICES or index != len(slices):
                raise PacketError("the frame's slices are missing or out of order")
            quantiser = Quantiser(*cursor.take(2)) if flags & 4 else quantiser
            if quantiser is None or quantiser.level >= LEVELS:
                raise PacketError("the frame's quantiser is missing or out of range")
            last = bool(flags & 1)
            length = None if last else cursor.varint()
            check, coded = cursor.uint(2), cursor.take(cursor.left if length is None else length)
            slices.append(Slice(index, bool(flags & 2), quantiser, check, coded))
        return cls(form, slices)


def read_format(key_body: bytes) -> FrameFormat:
    """The sampler and size that a key frame names, without decoding it."""
    if (form := _read_header(ByteReader(key_body))) is None:
        raise PacketError("the key frame's header is damaged")
    return form


def _read_header(cursor: ByteReader) -> FrameFormat | None:
    if cursor.left > MAX_BODY_BYTES:
        raise PacketError(f"the frame is over the limit of {MAX_BODY_BYTES:,} bytes")
    version, flags = divmod(cursor.uint(1), 16)
    if version != BODY_VERSION or flags > 1:
        raise PacketError("the frame is damaged or comes from a newer flcs; upgrade the server")
    if not flags:
        return None
    sampler, width, height, down, across = _FORMAT.unpack(cursor.take(_FORMAT.size))
    form = FrameFormat(sampler.hex(), width, height, (down, across))
    if fault := form.fault():
        raise PacketError(f"the packet claims {fault}")
    return form

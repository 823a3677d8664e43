"""The `paper` preset on the wire: 64x64 tiles, measured, rounded and deflated, each frame alone."""

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flcs_shared.codec.layout import BLOCK, Floats, Grid, Shorts
from flcs_shared.errors import PacketError
from flcs_shared.images.resize import Rgb

TILE = 64
TILE_VALUES = 3 * TILE * TILE  # the paper's n
MAX_TILE_ROWS = TILE_VALUES // 4

_OFFSET = np.int16(128)  # so that small values of either sign share their high byte


def tile_count(grid: Grid) -> int:
    """How many tiles cover a rectangle of blocks."""
    return -(-grid[0] * BLOCK // TILE) * -(-grid[1] * BLOCK // TILE)


def to_tiles(pixels: Rgb) -> Rgb:
    """[tile, value], with the last row and column repeated to fill whole tiles. Colour varies slowest."""
    height, width = pixels.shape[:2]
    padded = np.pad(pixels, ((0, -height % TILE), (0, -width % TILE), (0, 0)), "edge")
    squares = padded.reshape(-1, TILE, padded.shape[1] // TILE, TILE, 3)
    return squares.transpose(0, 2, 4, 1, 3).reshape(-1, TILE_VALUES)


def from_tiles(tiles: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    across = -(-width // TILE)
    squares = tiles.reshape(-1, across, 3, TILE, TILE).transpose(0, 3, 1, 4, 2)
    return squares.reshape(-1, across * TILE, 3)[:height, :width]


def pack_tiles(y: Floats, step: float) -> tuple[int, bytes]:
    """The check and the data of measurements [tile, row]. Any 8-bit tile's fit in 16 bits at a step of 1."""
    values = np.rint(y / np.float32(step)).astype("<i2")
    planes = (values + _OFFSET).reshape(-1, 1).view(np.uint8).T  # low bytes, then high bytes
    packer = zlib.compressobj(wbits=-15, strategy=zlib.Z_RLE)
    return _check(values), packer.compress(planes.tobytes()) + packer.flush()


def unpack_tiles(check: int, data: bytes, shape: tuple[int, int]) -> Shorts:
    """Measurements [tile, row] in steps."""
    try:
        raw = zlib.decompressobj(-15).decompress(data, 2 * shape[0] * shape[1])
        planes = np.frombuffer(raw, np.uint8).reshape(2, shape[0] * shape[1])
    except (zlib.error, ValueError) as error:
        raise PacketError("the frame's measurements are damaged") from error
    values: Shorts = planes.T.copy().view("<i2").reshape(shape) - _OFFSET
    if _check(values) != check:
        raise PacketError("the frame decodes to the wrong checksum")
    return values


def _check(values: Shorts) -> int:
    return zlib.crc32(values.tobytes()) & 0xFFFF

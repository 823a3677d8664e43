"""Features of the measurements y = Phi x, which need no image to be reconstructed."""

import numpy as np

from flcs_model.classify.arrays import Matrix
from flcs_shared.codec.body import Tile
from flcs_shared.codec.layout import ACROSS, BLOCK, DOWN, PLANE, ROWS, Ints
from flcs_shared.codec.sampler import FieldSampler
from flcs_shared.codec.slices import tile_pixels
from flcs_shared.codec.transform import SCALE, Picture
from flcs_shared.codec.unpack import Measurements
from flcs_shared.images.resize import Rgb

_NOISE = 20.0  # A measurement under this is about what the default quantiser rounds away.
_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.9, 0.98)


def measure(sampler: FieldSampler, image: Rgb) -> Matrix:
    """[row, block down, block across], as a node takes them."""
    grid = -(-image.shape[0] // BLOCK), -(-image.shape[1] // BLOCK)
    return sampler.measure(Picture(tile_pixels(image, Tile(0, 0, grid)))).reshape(ROWS, *grid)


def assemble(frame: Measurements) -> Matrix:
    """The same, from a frame's packets."""
    y = np.empty((ROWS, *frame.format.grid), np.float32)
    for piece, tile in zip(frame.slices, frame.format.tiles, strict=True):
        down, across = tile.grid
        y[:, tile.top : tile.top + down, tile.left : tile.left + across] = piece.y.reshape(ROWS, down, across)
    return y


def texture(sampler: FieldSampler, y: Matrix, rows: Ints) -> Matrix:
    """How colour and detail are spread over the blocks, wherever those lie and however many they are.

    Only `rows` of y are read. They begin with the three block means.
    """
    y = y.reshape(ROWS, -1)
    rgb = ((sampler.phi.colour.T @ y[:3]) / (SCALE * BLOCK) + 128).clip(0) + 5  # [colour, block]
    shares = rgb / rgb.sum(axis=0)
    green = shares[1] - (shares[0] + shares[2]) / 2
    rows = rows[rows >= 3]
    octave = np.rint(2 * np.log2(np.hypot(DOWN[rows], ACROSS[rows])))
    _, band = np.unique(PLANE[rows] * 100 + octave, return_inverse=True)
    members = np.equal.outer(np.unique(band), band)
    energy = np.log1p(members @ y[rows] ** 2 / (members.sum(axis=1, keepdims=True) * _NOISE**2))
    blocks = np.concatenate([shares, [green, np.log(rgb.sum(axis=0))], energy])  # [trait, block]

    parts = [np.quantile(blocks, _QUANTILES, axis=1)]
    pairs = np.triu_indices(len(blocks))
    lead = (green - green.min()) / (np.ptp(green) + 1e-6)
    for weights in (np.ones_like(lead), lead**2 + 1e-6, lead**6 + 1e-6):  # all, then ever greener blocks
        mean = np.average(blocks, axis=1, weights=weights)
        spread = np.cov(blocks, aweights=weights, ddof=0)[pairs]
        parts += [mean, np.sign(spread) * np.sqrt(np.abs(spread))]
    return np.concatenate([part.ravel() for part in parts]).astype(np.float32)

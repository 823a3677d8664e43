"""The image that a frame's measurements give with no decoder. A model's worth is what it adds to this."""

import numpy as np
import torch
from torch.nn import functional

from flcs_model.field import FieldModel
from flcs_model.model import Model, to_pixels
from flcs_shared.layout import Pixels
from flcs_shared.unpack import Measurements


def plain_image(model: Model, measurements: Measurements) -> Pixels | None:
    """Phi^T y, or None for a preset in which that is no picture."""
    if not isinstance(model, FieldModel):
        return None
    image = np.empty((measurements.height, measurements.width, 3), np.uint8)
    for piece, tile in zip(measurements.pieces, measurements.format.tiles, strict=True):
        y = torch.tensor(piece.y, device=model.device).float().reshape(1, -1, *tile.grid)
        tile.paste(to_pixels(functional.pixel_shuffle(model.phi.squares(model.phi.pictures(y)), 2))[0], image)
    return image

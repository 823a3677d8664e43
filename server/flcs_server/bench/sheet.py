"""Captioned pictures in a grid."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from flcs_shared.images import Rgb

_CAPTION_HEIGHT, _GAP, _MIN_WIDTH = 28, 6, 330


def contact_sheet(panels: Sequence[tuple[str, Rgb]], columns: int) -> Rgb:
    width = max(_MIN_WIDTH, *(rgb.shape[1] for _, rgb in panels)) + _GAP
    height = max(rgb.shape[0] for _, rgb in panels) + _CAPTION_HEIGHT + _GAP
    columns = min(columns, len(panels))
    sheet = Image.new("RGB", (columns * width + _GAP, -(-len(panels) // columns) * height), "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(16)
    for place, (caption, rgb) in enumerate(panels):
        left, top = _GAP + place % columns * width, place // columns * height
        draw.text((left, top + 5), caption, "black", font)
        sheet.paste(Image.fromarray(rgb), (left, top + _CAPTION_HEIGHT))
    return np.asarray(sheet)

"""The options that describe a site and its regions, for `traits` and `region`."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from flcs_shared.errors import InputError

if TYPE_CHECKING:
    from flcs_server.crop.shapes import Shape
    from flcs_shared.images import Size

WidthOption = Annotated[
    float | None,
    typer.Option(metavar="CM", help="What the picture spans from left to right. Gives area in cm²."),
]
OffsetOption = Annotated[
    float | None, typer.Option(metavar="HOURS", help="Of local standard time. Default: this machine's.")
]
PolygonOption = Annotated[
    str | None, typer.Option(metavar="POINTS", help='In fractions of the picture: "0.1,0.1 0.9,0.1 0.5,0.8".')
]
GridOption = Annotated[str | None, typer.Option(metavar="ROWSxCOLUMNS", help="A region a cell, such as 3x4.")]
CornersOption = Annotated[
    str | None,
    typer.Option(metavar="POINTS", help="The grid's: two opposite, or four. Default: the picture's."),
]
MaskOption = Annotated[Path | None, typer.Option(metavar="FILE", help="A PhenoCam mask: black is inside.")]
RegionsOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help='Named polygons, as JSON: {"NAME": [[x, y], ...]}.')
]
DrawnOnOption = Annotated[
    str | None,
    typer.Option(metavar="WxH", help="Points are pixels of, or the mask fits, a picture of this size."),
]
DailyOption = Annotated[bool, typer.Option("--daily", help="A row a day, in place of a row a frame.")]


def read_shapes(
    name: str | None,
    polygon: str | None,
    grid: str | None,
    corners: str | None,
    mask: Path | None,
    regions: Path | None,
    drawn_on: Size | None,
    frame: Size | None = None,
) -> dict[str, Shape]:
    from flcs_server.crop import outlines

    if sum(given is not None for given in (polygon, grid, mask, regions)) > 1:
        raise InputError("Give only one of --polygon, --grid, --mask and --regions.")
    if corners is not None and grid is None:
        raise InputError("--corners belongs to a grid. Give --grid too, or use --polygon.")
    if polygon is not None:
        return {name or "polygon": outlines.polygon(outlines.parse_points(polygon), drawn_on)}
    if grid is not None:
        if not (cells := re.fullmatch(r"\s*(\d{1,6})\s*[xX\u00d7]\s*(\d{1,6})\s*", grid)):
            raise InputError(f"{grid[:40]!r} is not a grid. Give ROWSxCOLUMNS, such as 3x4.")
        points = None if corners is None else outlines.parse_points(corners)
        return outlines.grid(name or "", int(cells[1]), int(cells[2]), points, drawn_on)
    if mask is not None:
        return {name or mask.stem: outlines.mask(mask, frame, drawn_on)}
    return outlines.read_polygons(regions, drawn_on) if regions else {}

"""flcs-server traits"""

from pathlib import Path
from typing import Annotated

import typer

from flcs_server.cli import site_options as site
from flcs_shared.console import say
from flcs_shared.errors import FlcsError
from flcs_shared.extras import require


def traits(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Images, or one image.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The CSV. Default: standard output.")] = Path("-"),
    daily: site.DailyOption = False,
    polygon: site.PolygonOption = None,
    grid: site.GridOption = None,
    corners: site.CornersOption = None,
    mask: site.MaskOption = None,
    regions: site.RegionsOption = None,
    drawn_on: site.DrawnOnOption = None,
    width_cm: site.WidthOption = None,
    utc_offset: site.OffsetOption = None,
) -> None:
    """Measure greenness, canopy cover, area and growth in a folder of images.

    An image that cannot be read is named and skipped, and the exit code is then 1.
    """
    require("server", "cv2")
    from flcs_server.crop.sites import Site
    from flcs_server.exports import output
    from flcs_server.survey import Survey
    from flcs_shared.images import parse_size

    output.check(out)
    size = parse_size(drawn_on)
    shapes = site.read_shapes(None, polygon, grid, corners, mask, regions, size)
    place = Site().changed(width_cm, utc_offset)
    survey = Survey(folder, shapes, place, size, None if utc_offset is None else place.zone)
    output.write(out, (survey.by_day() if daily else survey.by_image()).csv())
    if not output.is_stream(out):
        say(f"Wrote the traits of {survey.images - survey.skipped} images to {out}.")
    if survey.skipped:
        raise FlcsError(f"{survey.skipped} of {survey.images} images could not be read, and have no row.")

"""flcs-server region"""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Annotated

import typer

from flcs_server.cli import site_options as options
from flcs_server.cli.options import DataOption, NodeArgument
from flcs_server.places import data_folder
from flcs_shared.commands import group
from flcs_shared.errors import InputError
from flcs_shared.extras import require

if TYPE_CHECKING:
    from pathlib import Path

    from flcs_server.store import Store

region = group("Name the parts of a node's picture that get their own traits, and set its scale.")


@region.command()
def add(
    node: NodeArgument,
    name: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="For a grid, its cells' prefix.")
    ] = None,
    polygon: options.PolygonOption = None,
    grid: options.GridOption = None,
    corners: options.CornersOption = None,
    mask: options.MaskOption = None,
    regions: options.RegionsOption = None,
    drawn_on: options.DrawnOnOption = None,
    data: DataOption = None,
) -> None:
    """Add regions, or replace those of the same names, and measure their history.

    After Ctrl-C the regions stay, and `listen` or the next export measures the rest.
    """
    with _open(data) as store:
        from flcs_server.crop import regions as stored
        from flcs_server.crop.observer import catch_up
        from flcs_shared.images import parse_size

        if (polygon is not None and not name) or (regions and name):
            raise InputError("--polygon needs a NAME, and --regions takes its names from the file.")
        frame = stored.frame_size(store, node)
        shapes = options.read_shapes(name, polygon, grid, corners, mask, regions, parse_size(drawn_on), frame)
        if not shapes:
            raise InputError("Give the region's shape: --polygon, --grid, --mask or --regions.")
        stored.save(store, node, shapes, grid=(name or "") if grid else None)
        catch_up(store, node)
    print(f"Saved and measured {len(shapes)} region{'s' * (len(shapes) > 1)} of {node}.")


@region.command("list")
def show(
    node: NodeArgument,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the polygons as --regions reads them.")
    ] = False,
    data: DataOption = None,
) -> None:
    """Show a node's regions, with their latest canopy cover."""
    with _open(data) as store:
        from flcs_server.crop import regions, series

        named = regions.of_node(store, node)
        if as_json:
            print(json.dumps({part.name: part.shape.polygon for part in named if part.shape.polygon}))
            return
        for part in (regions.WHOLE, *named):
            point = series.latest(store, node, part.id)
            print(f"{f'{point.canopy_cover:.1%}' if point else '-':>6}  {part.name or '(the whole frame)'}")


@region.command()
def remove(
    node: NodeArgument,
    names: Annotated[list[str], typer.Argument(metavar="NAME...")],
    data: DataOption = None,
) -> None:
    """Forget regions and their traits. The frames stay."""
    with _open(data) as store:
        from flcs_server.crop import regions

        regions.remove(store, node, *names)
    print(f"Removed {', '.join(names)} from {node}.")


@region.command()
def site(
    node: NodeArgument,
    width_cm: options.WidthOption = None,
    utc_offset: options.OffsetOption = None,
    data: DataOption = None,
) -> None:
    """Set or show a node's scale and time zone. Both apply to its whole history."""
    with _open(data) as store:
        from flcs_server.crop import sites

        now = sites.get(store, node).changed(width_cm, utc_offset)
        if (width_cm, utc_offset) != (None, None):
            sites.put(store, node, now)
    scale = f"is {now.width_cm:g} cm wide" if now.width_cm else "has no scale"
    print(f"The view of {node} {scale}, and its days are those of UTC{now.utc_offset:+g}.")


def _open(data: Path | None) -> Store:
    require("server", "cv2")
    from flcs_server.store import Store

    return Store(data_folder(data))

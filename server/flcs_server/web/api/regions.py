"""Regions. A change is answered at once, and `listen` then measures the history."""

import asyncio
import base64
import io
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request, Response
from PIL import Image
from pydantic import Base64Bytes, BaseModel, ConfigDict, Field

from flcs_server.crop import outlines, regions
from flcs_server.crop.shapes import Point, Shape
from flcs_server.store import Store
from flcs_server.web.inputs import Data, Id, example, gives, store_with
from flcs_shared.images.resize import Size, parse_size

router = APIRouter()

_POINTS = (
    "[x, y] from the top left, in fractions of the frame's width and height, or in pixels of `drawn_on`."
)
_DRAWN_ON = "WxH of the picture on which it was drawn, in pixels."
_SIZE = r"^[1-9][0-9]{0,4}x[1-9][0-9]{0,4}$"
_LEFT = [[0, 0], [0.5, 0], [0.5, 1], [0, 1]]
_FILE = {"requestBody": {"required": True, "content": {"application/octet-stream": {}}}}


@dataclass(frozen=True)
class Region:
    """A mask has no `polygon`. A region that is redrawn gets a new `id`. The rest is as an edit takes it."""

    id: int
    name: str
    polygon: tuple[Point, ...] | None
    mask: str | None
    cell: str | None


class Outline(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str
    polygon: tuple[Point, ...] | None = Field(None, description="Corners, in fractions of the frame.")
    mask: Base64Bytes | None = Field(None, description="Or a PNG in Base64, white inside.")
    cell: str | None = Field(None, description="The name that its grid gave it, if it has another now.")

    def region(self) -> regions.Region:
        name, cell = outlines.check_name(self.name), outlines.check_name(self.cell or self.name)
        return regions.Region(0, name, Shape(self.polygon, self.mask), None if cell == name else cell)


class Change(BaseModel):
    model_config = ConfigDict(extra="forbid")

    before: Outline | None = Field(None, description="The region as it is listed. null adds one.")
    after: Outline | None = Field(None, description="What it becomes. null removes it.")


class Edit(BaseModel):
    model_config = example(changes=[{"after": {"name": "left", "polygon": _LEFT}}])

    changes: list[Change] = Field(max_length=2 * outlines.MAX_REGIONS)


class Polygon(BaseModel):
    model_config = example(name="left", polygon=_LEFT)

    name: str
    polygon: list[list[float]] = Field(description=f"Three or more corners, each {_POINTS}")
    drawn_on: str | None = Field(None, pattern=_SIZE, description=_DRAWN_ON)


class Grid(BaseModel):
    model_config = example(name="tray", rows=3, columns=4)

    name: str = Field(description="The cells are NAME A1, NAME A2 and so on.")
    rows: int
    columns: int
    corners: list[list[float]] | None = Field(
        None, description=f"Two opposite, or four clockwise from the top left. Each is {_POINTS}"
    )
    drawn_on: str | None = Field(None, pattern=_SIZE, description=_DRAWN_ON)

    def cells(self) -> dict[str, Shape]:
        return outlines.grid(self.name, self.rows, self.columns, self.corners, parse_size(self.drawn_on))


@router.get("/nodes/{node}/regions", summary="A node's regions")
def list_regions(data: Data, node: str) -> list[Region]:
    """Oldest first. The whole frame is always measured, and is not listed."""
    with store_with(data, node) as store:
        return _listed(store, node)


@router.post("/nodes/{node}/regions", summary="Save a polygon")
def save_polygon(data: Data, node: str, body: Polygon) -> list[Region]:
    """It replaces any region of its name, and its whole history is measured."""
    return _save(data, node, {body.name: outlines.polygon(body.polygon, parse_size(body.drawn_on))})


@router.patch("/nodes/{node}/regions", summary="Edit regions")
def edit(data: Data, node: str, body: Edit) -> list[Region]:
    """All the changes are made, or none. To undo them, swap each `before` and `after`.

    A renamed region keeps its history, classifier and labels. If a region is no longer as `before` says, or
    a new name is taken, the answer is 409.
    """
    with store_with(data, node) as store:
        size, changes = regions.frame_size(store, node), []
        for change in body.changes:
            old, new = (side.region() if side else None for side in (change.before, change.after))
            if new and not (old and old.shape == new.shape):
                new = replace(new, shape=_checked(new.shape, size))
            changes.append((old, new))
        try:
            regions.edit(store, node, changes)
        except regions.ConflictError as error:
            raise HTTPException(409, str(error)) from None
        return _listed(store, node)


@router.get("/nodes/{node}/grids", summary="A node's grids")
def list_grids(data: Data, node: str) -> list[regions.Grid]:
    """Each with its size, its corners and its regions."""
    with store_with(data, node) as store:
        return regions.grids(regions.of_node(store, node))


@router.post("/nodes/{node}/regions/grid", summary="Save a grid for a tray")
def save_grid(data: Data, node: str, body: Grid) -> list[Region]:
    """Each cell becomes a region. They replace all the cells of an earlier grid of this name."""
    return _save(data, node, body.cells(), body.name)


@router.post("/grid", summary="Lay out a grid")
def lay_out_grid(body: Grid) -> list[tuple[Point, ...] | None]:
    """The cells' polygons. Nothing is saved."""
    return [cell.polygon for cell in body.cells().values()]


@router.post("/nodes/{node}/regions/mask", summary="Save a PhenoCam mask", openapi_extra=_FILE)
async def save_mask(
    request: Request,
    data: Data,
    node: str,
    name: str,
    drawn_on: Annotated[str | None, Query(pattern=_SIZE, description=_DRAWN_ON)] = None,
) -> list[Region]:
    """The body is the image file, of the frame's size. Black is inside."""

    def save(file: bytes) -> list[Region]:
        with store_with(data, node) as store:
            size = regions.frame_size(store, node)
        return _save(data, node, {name: outlines.mask_from_bytes(file, size, parse_size(drawn_on))})

    return await asyncio.to_thread(save, await request.body())


@router.post("/nodes/{node}/mask", summary="Read a PhenoCam mask", openapi_extra=_FILE)
async def read_mask(request: Request, data: Data, node: str) -> str | None:
    """The body is an image file of the frame's shape. It comes back as an edit takes it, and is not saved."""

    def read(file: bytes) -> str | None:
        with store_with(data, node) as store:
            return _base64(_mask(file, regions.frame_size(store, node)))

    return await asyncio.to_thread(read, await request.body())


@router.get("/nodes/{node}/regions/{id}/mask.png", summary="A mask", **gives("image/png"))
def mask(data: Data, node: str, id: Id) -> Response:
    """White is inside."""
    with store_with(data, node) as store:
        region = _region(store, node, id)
    if region.shape.mask is None:
        raise HTTPException(404, f"Region {id} is a polygon, and has no mask.")
    return Response(region.shape.mask, media_type="image/png")


@router.delete("/nodes/{node}/regions/{id}", summary="Remove a region", status_code=204)
def remove(data: Data, node: str, id: Id) -> None:
    """Its traits go with it."""
    with store_with(data, node) as store:
        regions.remove(store, node, _region(store, node, id).name)


@router.delete("/nodes/{node}/regions", summary="Remove all of a node's regions", status_code=204)
def remove_all(request: Request, data: Data, node: str) -> None:
    """The whole frame's traits stay."""
    if request.query_params:
        raise HTTPException(400, "This removes every region, and takes no query. For one, use regions/ID.")
    with store_with(data, node) as store:
        regions.remove(store, node, *(region.name for region in regions.of_node(store, node)))


def _listed(store: Store, node: str) -> list[Region]:
    return [
        Region(region.id, region.name, region.shape.polygon, _base64(region.shape.mask), region.cell)
        for region in regions.of_node(store, node)
    ]


def _base64(mask: bytes | None) -> str | None:
    return base64.b64encode(mask).decode() if mask else None


def _checked(shape: Shape, frame: Size | None) -> Shape:
    if (shape.polygon is None) == (shape.mask is None):
        raise HTTPException(400, "A region has either a polygon or a mask.")
    if shape.mask is None:
        return outlines.polygon(shape.polygon)
    return Shape(mask=_mask(_mask(shape.mask, frame), frame))  # Each reading swaps black and white.


def _mask(file: bytes, frame: Size | None) -> bytes:
    """A PhenoCam mask of any size that has the frame's shape, as a PNG that is white inside."""
    png = outlines.mask_from_bytes(file, None).mask or b""
    size = Image.open(io.BytesIO(png)).size
    outlines.check_mask_size("The mask", size, frame or size, size)
    return png


def _save(data: Path, node: str, shapes: Mapping[str, Shape], grid: str | None = None) -> list[Region]:
    """Returns all of the node's regions."""
    with store_with(data, node) as store:
        regions.save(store, node, shapes, grid=grid)
        return _listed(store, node)


def _region(store: Store, node: str, id: int) -> regions.Region:
    for region in regions.of_node(store, node):
        if region.id == id:
            return region
    raise HTTPException(404, f"{node} has no region {id}. It may have been changed or removed since.")

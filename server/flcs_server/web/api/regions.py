"""Regions. A change is answered at once, and `listen` then measures the history."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from flcs_server.crop import outlines, regions
from flcs_server.crop.shapes import Point, Shape
from flcs_server.store import Store
from flcs_server.web.inputs import Data, Id, store_with
from flcs_shared.images.resize import parse_size

router = APIRouter()

_POINTS = (
    "[x, y] from the top left, in fractions of the frame's width and height, or in pixels of `drawn_on`."
)
_DRAWN_ON = "WxH of the picture on which it was drawn, in pixels."
_SIZE = r"^[1-9][0-9]{0,4}x[1-9][0-9]{0,4}$"
_FILE = {"requestBody": {"required": True, "content": {"application/octet-stream": {}}}}


@dataclass(frozen=True)
class Region:
    """A mask has no `polygon`. A region that is changed gets a new `id`."""

    id: int
    name: str
    polygon: tuple[Point, ...] | None


class Polygon(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    name: str
    polygon: list[list[float]] = Field(description=f"Three or more corners, each {_POINTS}")
    drawn_on: str | None = Field(None, pattern=_SIZE, description=_DRAWN_ON)


class Grid(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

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


@router.get(
    "/nodes/{node}/regions/{id}/mask.png",
    summary="A mask",
    responses={200: {"content": {"image/png": {}}}},
    response_class=Response,
)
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
    return [Region(region.id, region.name, region.shape.polygon) for region in regions.of_node(store, node)]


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

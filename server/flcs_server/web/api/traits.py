"""Series for charts: traits, true PSNR and labels."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Query

from flcs_server.audits.record import psnr_series
from flcs_server.crop import labels, series
from flcs_server.crop.days import Day
from flcs_server.web.fleet import as_object
from flcs_server.web.inputs import Data, Range, store_with

router = APIRouter(prefix="/nodes/{node}")


@dataclass(frozen=True)
class Columns:
    """Frames in daylight, oldest first. The lists have one length."""

    time: list[int]
    frame: list[int]
    gcc: list[float | None]
    rcc: list[float | None]
    canopy_cover: list[float]
    area_cm2: list[float | None]


@dataclass(frozen=True)
class Series:
    """The range has `total` frames in daylight, and `left_out` more that are dark, infrared and the like."""

    frames: Columns
    days: list[Annotated[Day, as_object(Day)]]
    total: int
    left_out: int


@dataclass(frozen=True)
class Audit:
    """The PSNR in dB of a run of reconstructions, against pictures that the node sent whole."""

    time: int
    psnr: float


@router.get("/traits", summary="A region's traits")
def traits(
    data: Data,
    node: str,
    span: Range,
    region: Annotated[str, Query(description="Default: the whole frame.")] = "",
    limit: Annotated[int, Query(ge=10, le=10_000)] = 2000,
) -> Series:
    """Past `limit`, the frames are an even selection. The days always take in all, and so does the CSV."""
    with store_with(data, node) as store:
        chart = series.chart(store, node, region, span, limit)
    return Series(Columns(**chart.frames), chart.days, chart.total, chart.left_out)


@router.get("/audits", summary="True PSNR")
def audits(data: Data, node: str, span: Range) -> list[Audit]:
    """Oldest first."""
    with store_with(data, node) as store:
        return [Audit(*row) for row in psnr_series(store, node, *span)]


@router.get("/labels", summary="The newest labels")
def newest_labels(data: Data, node: str) -> list[Annotated[labels.Label, as_object(labels.Label)]]:
    """Of each region that has a classifier."""
    with store_with(data, node) as store:
        return labels.latest(store, node)

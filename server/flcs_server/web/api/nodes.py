"""The fleet, a node's site, and alerts."""

from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query
from pydantic import BaseModel, ConfigDict, Field

from flcs_server.alerts import record
from flcs_server.alerts.record import Alert
from flcs_server.crop import sites
from flcs_server.crop.sites import Site
from flcs_server.store import Store
from flcs_server.web.fleet import Fleet, Node, read_fleet
from flcs_server.web.inputs import Data, Id, store_with
from flcs_shared.storage.sqlite import transaction

router = APIRouter()


class SiteChange(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    width_cm: float | None = Field(
        None, description="What the picture spans from left to right. null clears it."
    )
    utc_offset: float | None = Field(None, description="Hours of local standard time ahead of UTC.")


@router.get("/nodes", summary="The fleet")
def fleet(data: Data) -> Fleet:
    """Each node's counts, health, open alerts and newest traits."""
    with Store(data) as store:
        return read_fleet(store)


@router.get("/nodes/{node}", summary="One node")
def one_node(data: Data, node: str) -> Node:
    """As in the fleet."""
    with store_with(data, node) as store:
        return read_fleet(store, node).nodes[node]


@router.patch("/nodes/{node}/site", summary="Set a node's scale or time zone")
def change_site(data: Data, node: str, body: SiteChange) -> Site:
    """What is left out stays. Areas and days follow at once, for the whole history."""
    with store_with(data, node) as store, transaction(store.db):
        site = sites.get(store, node).changed(None, body.utc_offset)
        if "width_cm" in body.model_fields_set:
            site = replace(site, width_cm=body.width_cm)
        sites.put(store, node, site)
    return site


@router.get("/alerts", summary="Alerts")
def alerts(
    data: Data,
    node: Annotated[str | None, Query(description="Default: all.")] = None,
    limit: Annotated[int, Query(ge=1, le=5000)] = 100,
) -> list[Alert]:
    """Newest first. One that is open has no `ended`."""
    with Store(data) if node is None else store_with(data, node) as store:
        return record.recent(store, node, limit)


@router.post("/alerts/{id}/dismiss", summary="Dismiss an alert", status_code=204)
def dismiss(data: Data, id: Id) -> None:
    """It ends, and is not raised again for the same event."""
    with Store(data) as store:
        if not (found := record.get(store, id)):
            raise HTTPException(404, f"There is no alert {id}.")
        record.dismiss(store, found)

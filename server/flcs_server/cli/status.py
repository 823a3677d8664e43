from __future__ import annotations

import json
from typing import TYPE_CHECKING

from flcs_server.cli.options import DataOption, JsonOption
from flcs_server.store.folder import data_folder
from flcs_shared.terminal.text import age, amount

if TYPE_CHECKING:
    from flcs_server.admin.status import NodeStatus

_HEADINGS = ("NODE", "RECEIVED", "RECONSTRUCTED", "MISSING", "BYTES", "LAST FRAME", "LAST SEEN", "NOTES")


def status(data: DataOption = None, as_json: JsonOption = False) -> None:
    """Show each node's frames, gaps, health, alerts and problems."""
    from flcs_server.admin.status import fleet_status
    from flcs_server.store import Store

    with Store(data_folder(data)) as store:
        fleet = fleet_status(store)
    if as_json:
        print(json.dumps(fleet, default=vars))
        return
    if fleet.trouble:
        print(fleet.trouble, end="\n\n")
    if not fleet.nodes:
        print("No node has sent anything yet. On the node, run `flcs-edge doctor`.")
        return
    rows = [_HEADINGS, *(_row(name, node) for name, node in fleet.nodes.items())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    for name, node in fleet.nodes.items():
        for alert in node.alerts:
            print(f"{name}, alert since {age(alert.started)}: {alert.message}")
        for problem in node.problems:
            print(f"{name}, {age(problem.time)}: {problem.text}")


def _row(name: str, node: NodeStatus) -> tuple[str, ...]:
    health, upkeep = node.health or {}, node.upkeep
    notes = [
        *(f"ALERT: {alert.kind}" for alert in node.alerts),
        node.pending and f"{node.pending} pending",
        node.needs_model and f"{node.needs_model} need a model",
        node.undecodable and f"{node.undecodable} undecodable",
        health.get("activity") not in (None, "stored") and health["activity"],
        health.get("backlog_frames") and f"backlog {health['backlog_frames']}",
        health.get("doubtful_clock") and "doubtful clock",
        health.get("battery_percent") is not None and f"battery {health['battery_percent']}%",
        health.get("temperature_c") is not None and f"{health['temperature_c']} C",
        upkeep and upkeep.psnr is not None and f"{upkeep.psnr:.1f} dB true",
        upkeep and upkeep.behind and "model behind",
        upkeep and upkeep.rollout,
    ]
    counts = map(str, (node.received, node.reconstructed, node.missing))
    times = age(node.last_stored), age(node.last_seen)
    return name, *counts, amount(node.bytes), *times, ", ".join(str(note) for note in notes if note)

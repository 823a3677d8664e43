import json
from dataclasses import asdict
from typing import Annotated

import typer

from flcs_edge.cli.node_options import ConfigOption, StateOption
from flcs_shared.units import age, amount


def status(
    config: ConfigOption = None,
    state: StateOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show the last frame stored, the backlog and any trouble with delivery."""
    from flcs_edge.config import load_config
    from flcs_edge.status import node_status

    now = node_status(load_config(config, state=state))
    if as_json:
        print(json.dumps(asdict(now)))
        return
    lines = {
        "Node": f"{now.node}, sending to {now.broker}",
        "Sampler": now.sampler,
        "Last frame stored": age(now.last_frame),
        "Last acknowledged": age(now.last_acknowledged)
        if now.last_acknowledged
        else "never, since the link is one way"
        if now.one_way
        else "NEVER. Run `flcs-edge doctor` to see why.",
        "Backlog": f"{now.backlog_frames} frames, {amount(now.backlog_bytes)}",
        "Budget left": now.budget_left is not None and amount(now.budget_left),
        "Dropped": now.dropped_frames and f"{now.dropped_frames} frames, from a full or damaged outbox",
        "Outbox rebuilt": now.recoveries and f"{now.recoveries} times. Check the SD card.",
        "Not sent": now.foreign_frames and f"{now.foreign_frames} frames of another device. See `adopt`.",
        "Clock": now.doubtful_clock and "doubtful. Set it, or the server goes by the time of arrival.",
        "Problem": now.problem,
    }
    for label, text in lines.items():
        if text:
            print(f"{label + ':':<19}{text}")


def adopt(config: ConfigOption = None, state: StateOption = None) -> None:
    """Claim unsent frames after this card has moved to a replacement board. Not for a cloned card."""
    from flcs_edge.config import load_config
    from flcs_edge.status import adopt_frames

    print(f"Adopted {adopt_frames(load_config(config, state=state))} frames. `capture` will send them.")

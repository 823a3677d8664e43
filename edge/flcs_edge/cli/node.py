"""The commands that set a node up and look after it: join, doctor, status and adopt."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from flcs_edge.cli.options import ConfigOption, SamplerOption, StateOption
from flcs_shared.terminal.text import age, amount


def join(
    file: Annotated[Path, typer.Argument(help="The file that `flcs-server enroll` wrote.")],
    config: ConfigOption = None,
    state: StateOption = None,
) -> None:
    """Install this node's name, login, server address and sampler."""
    from flcs_edge.config import state_folder
    from flcs_edge.identity import install

    enrolment = install(file, state_folder(config, state))
    print(f"This device is now {enrolment.node} and sends to {enrolment.broker}.")
    print(f"Delete {file}, which holds its password. Then run `flcs-edge doctor`, and start `capture` anew.")


def doctor(
    config: ConfigOption = None,
    state: StateOption = None,
    camera: Annotated[str | None, typer.Option(metavar="N|DEVICE|URL", help="Default: 0.")] = None,
    source: Annotated[Path | None, typer.Option(metavar="PATH", help="Files in place of a camera.")] = None,
    sampler: SamplerOption = None,
    broker: Annotated[str | None, typer.Option(metavar="URL", help="As for capture.")] = None,
    node: Annotated[str | None, typer.Option(metavar="ID", help="As for capture.")] = None,
    picture: Annotated[
        Path | None, typer.Option(metavar="FILE.png", help="Save the test frame, to aim the camera.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=0.1, max=3600, metavar="SECONDS", help="How long to wait for the server.")
    ] = 10,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Test camera, disk, sampler, broker, server and clock, and name the remedy for each fault.

    No frame is stored or sent. The exit code is 1 if anything failed.
    """
    from flcs_edge.config import load_config
    from flcs_edge.doctor import examine

    settings = load_config(
        config, state=state, camera=camera, source=source, sampler=sampler, broker=broker, node=node
    )
    findings = []
    for finding in examine(settings, picture=picture, timeout=timeout):
        findings.append(finding)
        if not as_json:
            print(f"{finding.part:<9}{finding.verdict:<10}{finding.detail}", flush=True)
    if as_json:
        print(json.dumps([asdict(finding) for finding in findings]))
    if any(finding.verdict == "failed" for finding in findings):
        raise typer.Exit(1)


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
        "Clock": now.doubtful_clock and "doubtful. Set it. Until then the server corrects what times it can.",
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

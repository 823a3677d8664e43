"""flcs-edge doctor"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from flcs_edge.cli.node_options import ConfigOption, StateOption
from flcs_edge.cli.options import SamplerOption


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

"""A plan as text and as JSON."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict

from flcs_server.plan.constants import Constants
from flcs_server.plan.links import days_left_on
from flcs_server.plan.planner import Choice, LinkPlan
from flcs_shared.terminal.text import amount, duration, layout

_HEADINGS = ["codec", "frames a day", "PSNR", "B a frame", "sent a day", "cost a month", "battery (estimate)"]
_NO_FIT = "A node sends each frame within a day's airtime, and these are too large. Try a smaller --size."
_CLOSE = 0.7  # Frames under this share of the planned interval apart get a remark.


def to_text(plans: Mapping[str, LinkPlan], constants: Constants) -> str:
    parts = []
    for name, plan in plans.items():
        apart = "" if plan.seconds_apart is None else f", {duration(plan.seconds_apart)} apart"
        rows = [[codec, *_cells(choice)] for codec, choice in plan.codecs.items()]
        lines = [
            f"{name}: measured on {plan.frames_measured} frames of {plan.width}x{plan.height}{apart}",
            layout([[*_HEADINGS, ""], *rows]),
            f"Options for flcs-edge capture: {plan.node_options}" if plan.node_options else _NO_FIT,
            *remarks(plan),
        ]
        parts.append("\n".join(lines))
    parts.append(
        "PSNR and the bytes of a frame are measured. The rest follows from constants, many of them assumed:\n"
        "see and change them with --show-constants and --constants. Battery life is an estimate for "
        f"{constants['battery_wh']:g} Wh\nand a node that is off between frames. "
        f"Left on, it lasts {days_left_on(constants):.1f} days at most."
    )
    return "\n\n".join(parts)


def to_json(plans: Mapping[str, LinkPlan], constants: Constants) -> str:
    links = {name: asdict(plan) | {"remarks": list(remarks(plan))} for name, plan in plans.items()}
    return json.dumps({"links": links, "constants": constants}, indent=1)


def remarks(plan: LinkPlan) -> Iterator[str]:
    """Where the folder could not show what the link would see."""
    planned = duration(plan.seconds_apart_planned)
    if plan.frames_measured == 1:
        yield "With one image, flcs and x265 have no earlier frame to predict from. Give a time-lapse."
    elif plan.seconds_apart is None:
        yield f"The images have no times. If they are under {planned} apart, flcs and x265 will need more."
    elif plan.seconds_apart < _CLOSE * plan.seconds_apart_planned:
        yield f"The folder is too short for frames {planned} apart, on which flcs and x265 may need more."


def _cells(choice: Choice | None) -> list[str]:
    if choice is None:
        return ["0", *"-----", "link full"]
    frames, days = choice.frames_a_day, choice.estimated_battery_days
    return [
        f"{frames:.2g}" if frames < 10 else f"{frames:.0f}",
        f"{choice.psnr:.1f} dB",
        f"{choice.frame_bytes:,.0f}",
        amount(choice.daily_bytes),
        f"{choice.monthly_cost:,.2f}",
        f"{days:,.{int(days < 10)}f} days",
        "link full" * choice.link_full,
    ]

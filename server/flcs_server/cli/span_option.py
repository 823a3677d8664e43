"""The options that name a span of time."""

from datetime import UTC, datetime
from typing import Annotated

import typer

from flcs_shared.errors import InputError
from flcs_shared.packet import MAX_TIME

SinceOption = Annotated[str | None, typer.Option(metavar="TIME", help="Such as 2027-05-01, in UTC.")]
UntilOption = Annotated[str | None, typer.Option(metavar="TIME", help="Up to, and without, this time.")]


def time_span(since: str | None, until: str | None) -> tuple[float, float]:
    return 0 if since is None else _time("since", since), MAX_TIME + 1 if until is None else _time("until", until)


def _time(option: str, text: str) -> float:
    try:
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        raise InputError(f"--{option} must be a time such as 2027-05-01 or 2027-05-01T06:00+02:00.") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()

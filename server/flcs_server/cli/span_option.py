"""The options that name a span of time."""

from typing import Annotated

import typer

from flcs_server.span import parse_span as time_span

__all__ = ["SinceOption", "UntilOption", "time_span"]

SinceOption = Annotated[str | None, typer.Option(metavar="TIME", help="Such as 2027-05-01, in UTC.")]
UntilOption = Annotated[str | None, typer.Option(metavar="TIME", help="Up to, and without, this time.")]

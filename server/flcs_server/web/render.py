"""Pages from the templates. Every value is escaped, so names and messages stay text."""

import time
from datetime import UTC, datetime
from typing import Any

import jinja2
from fastapi import Request
from fastapi.responses import HTMLResponse

from flcs_server.alerts import record
from flcs_server.span import duration
from flcs_shared.units import age, amount


def _local(seconds: float, utc_offset: float) -> str:
    clock = datetime.fromtimestamp(seconds + utc_offset * 3600, UTC)
    return f"{clock.day} {clock:%b %Y, %H:%M}"


TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("flcs_server.web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
TEMPLATES.globals.update(now=time.time, alert_titles=record.TITLES)
TEMPLATES.filters.update(
    age=age,
    amount=amount,
    duration=duration,
    local=_local,
    number="{:,}".format,
    percent="{:.1%}".format,
    counted=lambda count, noun: f"{count:,} {noun}{'s' * (count != 1)}",
)


def page(request: Request, name: str, **values: Any) -> HTMLResponse:
    has_password = getattr(request.state, "password", None) is not None
    template = TEMPLATES.get_template(f"{name}.html")
    return HTMLResponse(
        template.render(name=name, path=request.scope["path"], has_password=has_password, **values)
    )

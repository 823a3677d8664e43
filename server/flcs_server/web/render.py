"""Answers: pages from the templates, and errors as a page for a person or as JSON for a program.

Every value in a page is escaped, so names and messages stay text.
"""

import re
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import jinja2
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from markupsafe import Markup, escape
from starlette.exceptions import HTTPException

from flcs_server.alerts import record
from flcs_shared.errors import FlcsError, InputError
from flcs_shared.terminal.text import age, amount, duration

EXPLAINED = (HTTPException, RequestValidationError, FlcsError)


def _local(seconds: float, utc_offset: float) -> str:
    clock = datetime.fromtimestamp(seconds + utc_offset * 3600, UTC)
    return f"{clock.day} {clock:%b %Y, %H:%M}"


def _prose(text: str) -> Markup:
    """What stands between backticks becomes code."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))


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
    prose=_prose,
    number="{:,}".format,
    percent="{:.1%}".format,
    counted=lambda count, noun: f"{count:,} {noun}{'s' * (count != 1)}",
)


def page(request: Request, name: str, **values: Any) -> HTMLResponse:
    has_password = getattr(request.state, "password", None) is not None
    template = TEMPLATES.get_template(f"{name}.html")
    html = template.render(name=name, path=request.scope["path"], has_password=has_password, **values)
    return HTMLResponse(html, headers={"Cache-Control": "no-store"})  # Or Back shows it after Sign out.


@dataclass(frozen=True)
class Failure:
    """Why a request was refused, in a sentence."""

    detail: str


def wants_page(request: Request) -> bool:
    return not request.scope["path"].startswith(("/api/", "/metrics", "/static/"))


async def explain(request: Request, error: Exception) -> Response:
    status, text, headers = 400 if isinstance(error, InputError) else 503, str(error), None
    if isinstance(error, HTTPException):
        status, text, headers = error.status_code, error.detail, error.headers
    elif isinstance(error, FlcsError):
        text = error.spelled(str)
    elif isinstance(error, RequestValidationError):
        status, text = 400, _first_fault(error)
    text = text.encode(errors="replace").decode()  # JSON can carry half a surrogate pair, and UTF-8 cannot.
    answer = page(request, "error", message=text) if wants_page(request) else JSONResponse({"detail": text})
    answer.status_code = status
    answer.headers.update(headers or {})
    return answer


def _first_fault(error: RequestValidationError) -> str:
    fault = error.errors()[0]
    if fault["type"] == "json_invalid":
        return f"The body is not JSON: {fault['ctx']['error']} at character {fault['loc'][-1]}."
    if fault["loc"] == ("body",):
        return "The body must be a JSON object, sent with Content-Type: application/json."
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"][1:])
    return f"{place[1:80]}: {fault['msg']}."

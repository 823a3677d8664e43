"""Errors as answers: a page for a person, and {"detail": "a sentence"} for a program."""

from dataclasses import dataclass

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from flcs_server.web.render import page
from flcs_shared.errors import FlcsError, InputError

EXPLAINED = (HTTPException, RequestValidationError, FlcsError)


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
    elif isinstance(error, RequestValidationError):
        status, text = 400, _first_fault(error)
    text = text.replace("--drawn-on", "drawn_on").replace("--nights", "nights=true")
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

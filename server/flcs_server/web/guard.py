"""What every request passes first: it must not come from another site, be too large, or lack a login."""

import re
from urllib.parse import urlencode

from fastapi import HTTPException, Request
from fastapi.responses import RedirectResponse
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from flcs_server.crop.outlines import MAX_MASK_BYTES
from flcs_server.web import render
from flcs_server.web.login import Logins
from flcs_shared.errors import FlcsError

MAX_BODY = 2**20

_HEADERS = {
    # Plotly writes its own style sheet into the page.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' blob:; connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "private, no-cache",
}
_LOOPBACK_HOST = re.compile(r"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip", "via")
_LOCKED = "The dashboard needs a password to be used from here. On the server, run `flcs-server password`."


class Guard:
    """`local` says that the port is bound to loopback. Only then can the login be done without."""

    def __init__(self, app: ASGIApp, logins: Logins, local: bool) -> None:
        self._app = app
        self._logins = logins
        self._local = local

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        request = Request(scope)
        try:
            _check_site(request)
            _check_size(request)
            answer = await self._admit(request)
        except (HTTPException, FlcsError) as error:
            answer = await render.explain(request, error)
        await answer(scope, receive, send_with_headers)

    async def _admit(self, request: Request) -> ASGIApp:
        path = request.scope["path"]
        if path.startswith("/static/"):
            return self._app
        record = request.state.password = self._logins.password.read()
        if record is None:
            if self._local and _asked_here(request):
                return self._app
            raise HTTPException(403, _LOCKED)
        if path == "/login" or await self._logins.signed_in(request, record):
            return self._app
        if render.wants_page(request):
            return RedirectResponse(f"/login?{urlencode({'next': path})}", 303)
        challenge = {"WWW-Authenticate": 'Bearer realm="flcs"'}  # Basic would make a browser ask by itself.
        raise HTTPException(401, "Sign in, or send the dashboard's password by HTTP Basic.", challenge)


def _asked_here(request: Request) -> bool:
    """Another site can point its own name at 127.0.0.1, and a proxy brings strangers there."""
    named = _LOOPBACK_HOST.fullmatch(request.headers.get("host", ""))
    return bool(named) and not any(name in request.headers for name in _PROXY_HEADERS)


def _check_site(request: Request) -> None:
    """Another site may link to a page, and nothing more.

    Browsers send Sec-Fetch-Site only to HTTPS and loopback, but Origin with every write.
    Programs send neither.
    """
    headers = request.headers
    if site := headers.get("sec-fetch-site"):
        link = request.method == "GET" and headers.get("sec-fetch-dest") == "document"
        allowed = site in ("same-origin", "none") or (link and render.wants_page(request))
    else:
        allowed = "origin" not in headers or headers["origin"].partition("://")[2] == headers.get("host")
    if not allowed:
        raise HTTPException(403, "This request came from another web site, so it was refused.")


def _check_size(request: Request) -> None:
    limit = MAX_MASK_BYTES if request.scope["path"].endswith("/regions/mask") else MAX_BODY
    if "transfer-encoding" in request.headers:
        raise HTTPException(411, "Send the body with a Content-Length.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise HTTPException(413, f"The request is over {limit // 2**20} MiB, too large for this purpose.")

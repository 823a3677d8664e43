"""Alerts by HTTP POST. A webhook's address is often its secret, so messages name only the host."""

import logging
from urllib.parse import urlsplit

from flcs_server.alerts import record
from flcs_server.store import Store
from flcs_shared.errors import FlcsError, InputError

log = logging.getLogger(__name__)

_TIMEOUT_S = 15
_BODY_REFUSED = (400, 413, 415, 422)


def check_url(url: str) -> str:
    import httpx

    try:
        parsed = httpx.URL(url := url.strip())
        usable = parsed.scheme in ("http", "https") and parsed.host and urlsplit(url).port != 0
    except (httpx.InvalidURL, ValueError):
        usable = False
    if not usable:
        raise InputError("--webhook must be a web address, such as https://example.org/hook.")
    return url


class Webhook:
    """With no address it discards its notices, or one given next year would be told of every old alert."""

    def __init__(self, store: Store, url: str | None) -> None:
        self._store, self._url = store, url

    def step(self) -> None:
        for notice in record.waiting(self._store, "webhook"):
            if self._url:
                _post(self._url, notice)

    def close(self) -> None:
        pass


def _post(url: str, notice: record.Notice) -> None:
    import httpx

    host, headers = (
        urlsplit(url).hostname,
        {"Content-Type": "application/json", "Idempotency-Key": notice.key},
    )
    try:
        with httpx.stream("POST", url, content=notice.body, headers=headers, timeout=_TIMEOUT_S) as response:
            status = response.status_code
    except httpx.HTTPError as error:
        raise FlcsError(
            f"Cannot reach the webhook at {host} ({type(error).__name__}). Check --webhook and the network."
        ) from None
    if status in _BODY_REFUSED:
        log.error("The webhook at %s refused an alert (HTTP %d). It must take flcs's JSON.", host, status)
    elif not 200 <= status < 300:
        raise FlcsError(f"The webhook at {host} answered HTTP {status}. Check --webhook.")

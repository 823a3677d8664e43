"""A node's settings. An option beats the config file, which beats what `join` installed."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from datetime import time
from pathlib import Path
from typing import Any

from platformdirs import user_state_path

from flcs_edge import identity
from flcs_edge.identity import default_node
from flcs_shared import settings
from flcs_shared.codec.body import MAX_KEY_INTERVAL
from flcs_shared.codec.encoder import DEFAULT_KEY_INTERVAL
from flcs_shared.errors import InputError
from flcs_shared.mqtt.broker import Broker
from flcs_shared.mqtt.topics import check_node_name
from flcs_shared.settings import LOGIN_KEYS, beside, read_settings, with_login
from flcs_shared.storage.files import check_private
from flcs_shared.wire.airtime import FAIR_USE_S, MAX_PAYLOAD, SPREADING_FACTORS, airtime
from flcs_shared.wire.fragments import MIN_MESSAGE_BYTES
from flcs_shared.wire.one_way import KEY_INTERVAL, MAX_PARITY, Cut

log = logging.getLogger(__name__)

MIN_AUDIT_BYTES = 400

_AUDIT_OUTBOX_BYTES = 50_000_000
_LEAST_AUDIT_BUDGET = 3000
_YEAR = 366 * 86_400
_PASSWORD = re.compile(r"://.*(@|pass|pwd|token|key|auth)", re.IGNORECASE)


def default_state() -> Path:
    return user_state_path("flcs") / "node"


def _size(value: Any) -> tuple[int, int] | None:
    from flcs_shared.images.resize import parse_size

    return parse_size("{}x{}".format(*value) if isinstance(value, tuple) else settings.text(value))


def _path(value: Any) -> Path:
    return value if isinstance(value, Path) else Path(settings.text(value))


def _broker(value: Any) -> Broker:
    return value if isinstance(value, Broker) else Broker.parse(settings.text(value))


def _key(read: Callable[[Any], object]) -> dict[str, Callable[[Any], object]]:
    return {"read": read}


@dataclass(frozen=True, kw_only=True)
class Config:
    """Each field is a key of the config file, and docs/pi.md says what it does."""

    camera: str | None = field(default=None, repr=False, metadata=_key(settings.camera))
    source: Path | None = field(default=None, metadata=_key(_path))
    camera_timeout: float = field(default=45, metadata=_key(settings.number(1, 3600, "seconds")))
    white_balance: str | tuple[float, float] = field(default="lock", metadata=_key(settings.white_balance))
    focus: float | None = field(default=None, metadata=_key(settings.number(0, 32, "dioptres")))

    size: tuple[int, int] | None = field(default=None, metadata=_key(_size))
    sampler: Path | None = field(default=None, metadata=_key(_path))
    quality: int | None = field(default=None, metadata=_key(settings.whole(1, 100)))
    key_interval: int = field(
        default=DEFAULT_KEY_INTERVAL, metadata=_key(settings.whole(1, MAX_KEY_INTERVAL))
    )
    max_bytes: int | None = field(default=None, metadata=_key(settings.byte_count(1)))

    interval: float = field(default=900, metadata=_key(settings.number(0, _YEAR, "seconds")))
    once: bool = field(default=False, metadata=_key(settings.flag))
    deadline: float = field(default=120, metadata=_key(settings.number(0.1, _YEAR, "seconds")))
    daylight: tuple[time, time] | None = field(default=None, metadata=_key(settings.window))
    dark_below: float = field(default=20, metadata=_key(settings.number(0, 255)))

    broker: Broker = field(default_factory=Broker, metadata=_key(_broker))
    node: str = field(
        default_factory=default_node, metadata=_key(lambda v: check_node_name(settings.text(v)))
    )
    state: Path = field(default_factory=default_state, metadata=_key(_path))
    outbox_bytes: int = field(default=500_000_000, metadata=_key(settings.byte_count(1000)))
    send_every: int = field(default=1, metadata=_key(settings.whole(1, 100_000)))
    max_packet: int | None = field(default=None, metadata=_key(settings.byte_count(MIN_MESSAGE_BYTES)))
    daily_budget: int | None = field(default=None, metadata=_key(settings.byte_count(1)))

    audit_every: int | None = field(default=None, metadata=_key(settings.whole(1, 1_000_000)))
    audit_run: int = field(default=4, metadata=_key(settings.whole(1, 64)))
    audit_bytes: int | None = field(default=None, metadata=_key(settings.byte_count(MIN_AUDIT_BYTES)))

    one_way: bool = field(default=False, metadata=_key(settings.flag))
    parity: int | None = field(default=None, metadata=_key(settings.whole(0, MAX_PARITY)))
    modem_command: tuple[str, ...] | None = field(default=None, repr=False, metadata=_key(settings.command))
    spool: Path | None = field(default=None, metadata=_key(_path))
    spreading_factor: int | None = field(
        default=None, metadata=_key(settings.whole(SPREADING_FACTORS[0], SPREADING_FACTORS[-1]))
    )
    daily_airtime: float = field(default=FAIR_USE_S, metadata=_key(settings.number(1, 86_400, "seconds")))

    @property
    def cut(self) -> Cut | None:
        """How packets are cut on a one-way link. None on any other."""
        return Cut.of(self.max_packet, self.parity) if self.one_way else None

    @property
    def audit_outbox_bytes(self) -> int:
        """The part of `outbox_bytes` that waiting audits may take."""
        return min(self.outbox_bytes // 10, _AUDIT_OUTBOX_BYTES) if self.audit_every else 0

    @property
    def destination(self) -> str:
        return str(self.modem_command[0] if self.modem_command else self.spool or self.broker)


_READERS = {key.name: key.metadata["read"] for key in fields(Config)}


def load_config(path: Path | None = None, **options: Any) -> Config:
    """Merge the file at `path` with command-line `options`, of which None means "not given"."""
    from_file, login = _read_file(path)
    given = _read({key: value for key, value in options.items() if value is not None}, None)
    if "camera" in given or "source" in given:
        from_file = {key: value for key, value in from_file.items() if key not in ("camera", "source")}
    settings = from_file | given
    config = _with_link(Config(**settings), settings)
    _check_audits(config, settings)
    if path is not None and login:
        config = replace(config, broker=with_login(config.broker, login, path))
    else:
        config = _with_enrolment(config, settings)
    if not config.broker.private:
        log.warning("Frames to %s are not encrypted. Enrol this node to use TLS.", config.broker)
    return config


def state_folder(path: Path | None, option: Path | None) -> Path:
    """Where `load_config` would put the state, without reading an enrolment that may be damaged."""
    return option or _read_file(path)[0].get("state") or default_state()


def camera_label(camera: str) -> str:
    """The camera as logs may show it. A stream keeps only its host: a password can be anywhere else."""
    scheme, is_stream, rest = camera.partition("://")
    if not is_stream:
        return camera
    host = re.match(r"[\w.\[\]:-]*", rest)
    if "@" in rest:  # the password may itself hold @ or /
        host = re.match(r"[\d.]{7,}(:\d+)?(?=/|$)", rest.rpartition("@")[2])
    return f"{scheme}://{host[0] if host else '...'}"


def _read_file(path: Path | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """The file's settings, and apart from them its login."""
    written = {} if path is None else read_settings(path, [*_READERS, *LOGIN_KEYS])
    login = {key: written.pop(key) for key in LOGIN_KEYS if key in written}
    return _read(written, path), login


def _read(raw: dict[str, Any], path: Path | None) -> dict[str, Any]:
    """Check the values of the file at `path`, or of the command line if it is None."""
    settings = {}
    for key, value in raw.items():
        where = f"--{key.replace('_', '-')}" if path is None else f"{key} in {path}"
        try:
            settings[key] = _READERS[key](value)
        except ValueError as expected:
            raise InputError(f"{where} must be {expected}.") from None
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        if path is not None and isinstance(settings[key], Path):
            settings[key] = beside(path, str(settings[key]))
    if "camera" in settings and "source" in settings:
        raise InputError(f"{path or 'The command'} has both a camera and a source. Keep one.")
    if _PASSWORD.search(settings.get("camera", "")):
        if path is None:
            raise InputError(
                "Other users can read a camera's password on the command line. "
                'Put camera = "ADDRESS" in a file with mode 600, and give that file to --config.'
            )
        check_private(path)
    return settings


def _with_link(config: Config, settings: dict[str, Any]) -> Config:
    """Fill in what follows from a one-way link, and turn LoRa's airtime into a budget of bytes."""
    if config.modem_command and config.spool:
        raise InputError("There is both a modem command and a spool folder. Keep one.")
    if "daily_airtime" in settings and not config.spreading_factor:
        raise InputError("Airtime depends on the radio's data rate. Give --spreading-factor as well.")
    if not (config.one_way or settings.keys() & {"parity", "modem_command", "spool", "spreading_factor"}):
        return config
    config = replace(config, one_way=True, key_interval=settings.get("key_interval", KEY_INTERVAL))
    if factor := config.spreading_factor:
        size = Cut.of(config.max_packet or MAX_PAYLOAD[factor], None).max_packet
        budget = int(config.daily_airtime / airtime(size, factor) * size)
        config = replace(config, max_packet=size, daily_budget=min(budget, config.daily_budget or budget))
    return config


def _check_audits(config: Config, settings: dict[str, Any]) -> None:
    if not settings.keys() & {"audit_every", "audit_run", "audit_bytes"}:
        return
    if config.one_way:
        raise InputError(
            "Audits need a link with acknowledgements, and this one is one way. Remove the audit settings."
        )
    if config.audit_every is None:
        raise InputError("No audit is taken until you say how often. Give --audit-every as well.")
    if config.daily_budget is not None and config.daily_budget < _LEAST_AUDIT_BUDGET:
        raise InputError(
            f"A daily budget under {_LEAST_AUDIT_BUDGET:,} bytes has no room for audits. "
            "Raise it, or remove the audit settings."
        )


def _with_enrolment(config: Config, settings: dict[str, Any]) -> Config:
    """Fill in what `join` installed. Its login goes only to a broker that its pinned CA vouches for."""
    enrolment = identity.installed(config.state)
    if enrolment is None:
        return config
    broker, node = settings.get("broker", enrolment.broker), settings.get("node", enrolment.node)
    if broker.tls:
        if node != enrolment.node:
            raise InputError(
                f"This device joined as {enrolment.node} and cannot send as {node}. "
                "Remove the node setting, or join with that node's file."
            )
        broker = replace(enrolment.broker, host=broker.host, port=broker.port)
    return replace(
        config, broker=broker, node=node, sampler=config.sampler or config.state / identity.SAMPLER_FILE
    )

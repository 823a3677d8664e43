"""Reading the TOML files that people write: unknown keys are refused, and no message quotes a password."""

import difflib
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from flcs_shared.connection import Broker
from flcs_shared.errors import InputError
from flcs_shared.files import check_private, read_text

MAX_BYTES = 64 * 1024
LOGIN_KEYS = ("username", "password", "ca_file")


def read_settings(path: Path, keys: Collection[str]) -> dict[str, Any]:
    """The file's settings, all of which are among `keys`."""
    text = read_text(path, MAX_BYTES)
    try:
        settings = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        cause = error if isinstance(error, tomllib.TOMLDecodeError) else "a value is too long or too deep"
        unseen = " It has no-break spaces, as copied text often does: retype them." if "\xa0" in text else ""
        raise InputError(
            f'{path} is not valid TOML: {cause}.{unseen} Write one `key = 5` or `key = "text"` a line, '
            "with straight quotes."
        ) from None
    for key, value in settings.items():
        if isinstance(value, dict):
            raise InputError(
                f"{path} has a section {key!r}. Remove its header: all keys go at the top level."
            )
        if key not in keys:
            near = difflib.get_close_matches(key.lower(), keys, n=1)
            remedy = f"Did you mean {near[0]!r}?" if near else f"The keys are: {', '.join(sorted(keys))}."
            raise InputError(f"{path} has an unknown key {key!r}. {remedy}")
    if "password" in settings:
        check_private(path)
    return settings


def with_login(broker: Broker, settings: Mapping[str, Any], path: Path) -> Broker:
    """The broker with whichever of LOGIN_KEYS the file at `path` gave."""
    login = {key: settings[key] for key in LOGIN_KEYS if key in settings}
    for key, value in login.items():
        if not isinstance(value, str) or not value:
            raise InputError(f'{key} in {path} must be text in quotes, as in {key} = "...".')
    if "password" in login and "username" not in login:
        raise InputError(f"{path} has a password and no username. Add one.")
    if "ca_file" in login:
        login["ca"] = read_text(beside(path, login.pop("ca_file")), 16 * MAX_BYTES)
    return replace(broker, **login)


def beside(path: Path, name: str) -> Path:
    """A path written in the file at `path`. A relative one starts at that file's folder."""
    if not name.isprintable():
        raise InputError(f"The path {name!r} in {path} has a control character. Write it with / and no \\.")
    return path.parent / (Path.home() / name[2:] if name.startswith("~/") else name)

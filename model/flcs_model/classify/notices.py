"""How this package tells of its work. It prints nothing until a program turns its log on."""

import logging
from collections.abc import Iterable

from flcs_shared.terminal import console
from flcs_shared.terminal.console import Counted, T

log = logging.getLogger("flcs_model.classify")
log.addHandler(logging.NullHandler())


def progress(items: Counted[T], label: str) -> Iterable[T]:
    return console.progress(items, label) if log.isEnabledFor(logging.INFO) else items

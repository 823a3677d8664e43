"""The sampler that a node uses, kept in its state folder so that an upgrade does not change it."""

import logging

from flcs_edge.config import Config
from flcs_shared.errors import ModelError
from flcs_shared.files import write_private
from flcs_shared.sampler import Sampler, load_sampler

log = logging.getLogger(__name__)

FILE = "sampler.npz"


def node_sampler(config: Config, *, pin: bool = True) -> Sampler:
    """The configured sampler, else the one that this node used last, else the starter."""
    path = config.state / FILE
    pinned = None
    if path.exists():
        try:
            pinned = load_sampler(path)
        except ModelError:
            log.warning("%s is damaged, so the configured sampler or the starter takes its place.", path)
    sampler = pinned if pinned and config.sampler is None else load_sampler(config.sampler)
    if pin and (pinned is None or pinned.id != sampler.id):
        write_private(path, sampler.to_bytes())
    return sampler

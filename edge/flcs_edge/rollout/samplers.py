"""Which sampler a node uses: the one that it started with, or one that a rollout has brought.

Both are kept in the state folder, so that an upgrade does not change them.
"""

import logging
from pathlib import Path

from flcs_edge.config import Config
from flcs_edge.outbox.queue import Outbox
from flcs_edge.outbox.state import ROLLOUT, Rollout
from flcs_shared.codec.load import load_sampler
from flcs_shared.codec.sampler import Sampler
from flcs_shared.errors import ModelError
from flcs_shared.storage.files import make_private_folder, write_private

log = logging.getLogger(__name__)

FILE = "sampler.npz"

FOLDER = "samplers"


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


class Samplers:
    """Tracks the sampler in use: the last one rolled out, until the node's `own` sampler is changed."""

    def __init__(self, state: Path, outbox: Outbox, own: Sampler) -> None:
        self.folder = state / FOLDER
        self._outbox = outbox
        self._own = self.current = own
        if (saved := outbox.note(ROLLOUT)) and saved["own"] != own.id:
            log.info("The configured sampler has changed, so it takes the place of the one rolled out.")
            outbox.save(ROLLOUT.set(None))
        elif saved:
            self.current = self.find(saved["new"]) or self.find(saved["old"]) or own

    def find(self, sampler_id: str) -> Sampler | None:
        if sampler_id == self._own.id:
            return self._own
        path = self._path(sampler_id)
        try:
            return load_sampler(path) if path.exists() else None
        except ModelError:
            log.error("%s is damaged, so it is not used. Run `flcs-server rollout` again.", path)
            return None

    def add(self, sampler_id: str, data: bytes) -> Sampler:
        """Raises ModelError unless `data` is that sampler, in a form that this release can use."""
        sampler = Sampler.from_bytes(data)
        if sampler.id != sampler_id:
            raise ModelError(f"the file holds sampler {sampler.id}, not {sampler_id}")
        make_private_folder(self.folder)
        write_private(self._path(sampler_id), data)
        return sampler

    def use(self, sampler: Sampler, offer: int | None = None) -> None:
        """Change to `sampler` at the next frame, which is a key frame. No file is deleted before `tidy`."""
        change = Rollout(
            own=self._own.id, old=self.current.id, new=sampler.id, offer=offer or self.last_offer()
        )
        self._outbox.save(ROLLOUT.set(change))
        self.current = sampler

    def last_offer(self) -> int | None:
        """The serial of the last offer that was taken up."""
        return saved["offer"] if (saved := self._outbox.note(ROLLOUT)) else None

    def earlier(self) -> Sampler | None:
        saved = self._outbox.note(ROLLOUT)
        return self.find(saved["old"]) if saved and saved["old"] != self.current.id else None

    def tidy(self) -> None:
        """Keep the sampler in use and the one before, so that a rollback needs no download."""
        saved = self._outbox.note(ROLLOUT)
        for path in self.folder.glob("*"):
            if not saved or path.stem not in (saved["old"], saved["new"]):
                path.unlink()

    def _path(self, sampler_id: str) -> Path:
        return self.folder / f"{sampler_id}.npz"

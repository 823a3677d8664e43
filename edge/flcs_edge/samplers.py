"""The samplers that rollouts have brought, and which one is in use."""

import logging
from pathlib import Path

from flcs_edge.outbox import Outbox
from flcs_shared.errors import ModelError
from flcs_shared.files import make_private_folder, write_private
from flcs_shared.sampler import Sampler, load_sampler

log = logging.getLogger(__name__)

FOLDER = "samplers"


class Samplers:
    """A rollout beats the node's `own` sampler until the settings or an enrolment give it another."""

    def __init__(self, state: Path, outbox: Outbox, own: Sampler) -> None:
        self.folder = state / FOLDER
        self._outbox = outbox
        self._own = self.current = own
        if (saved := outbox.note("rollout")) and saved["own"] != own.id:
            log.info("The configured sampler has changed, so it takes the place of the one rolled out.")
            outbox.save_notes({"rollout": None})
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
        """From the next frame on, which is a key frame. No file is deleted before `tidy`."""
        change = {"own": self._own.id, "old": self.current.id, "new": sampler.id}
        self._outbox.save_notes({"rollout": change | {"offer": offer or self.last_offer()}})
        self.current = sampler

    def last_offer(self) -> int | None:
        """The serial of the last offer that was taken up."""
        serial: int | None = (self._outbox.note("rollout") or {}).get("offer")
        return serial

    def earlier(self) -> Sampler | None:
        saved = self._outbox.note("rollout")
        return self.find(saved["old"]) if saved and saved["old"] != self.current.id else None

    def tidy(self) -> None:
        """Keep the sampler in use and the one before, so that a rollback needs no download."""
        saved = self._outbox.note("rollout") or {}
        for path in self.folder.glob("*"):
            if path.stem not in (saved.get("old"), saved.get("new")):
                path.unlink()

    def _path(self, sampler_id: str) -> Path:
        return self.folder / f"{sampler_id}.npz"

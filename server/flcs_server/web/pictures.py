"""A frame's picture for a browser: from its file, from its preview, or else rebuilt from its packets."""

import io
import logging
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np
from PIL import Image

from flcs_server.crop import previews
from flcs_server.reconstruct import images
from flcs_server.reconstruct.chains import Packets
from flcs_server.reconstruct.pipeline import Pipeline, open_pool
from flcs_server.reconstruct.pool import Pool
from flcs_server.store import Store, StoredFrame
from flcs_shared.errors import FlcsError

log = logging.getLogger(__name__)

_REMEMBERED = 16
_PATIENCE_S = 30
IDLE_S = 120


class Pictures:
    """Each method gives None while the picture is being rebuilt. Asking again keeps that going."""

    def __init__(self, data: Path) -> None:
        self._data = data
        self._changed = threading.Condition()
        self._asked: dict[StoredFrame, float] = {}
        self._made: dict[StoredFrame, bytes] = {}
        self._expected = threading.Event()
        threading.Thread(target=self._work, daemon=True).start()

    def expect(self) -> None:
        """Start the worker now, since that takes longer than a picture does."""
        self._expected.set()

    def png(self, frame: StoredFrame) -> bytes | None:
        with Store(self._data) as store:
            return images.kept_file(store, frame) or self._rebuilt(frame)

    def jpeg(self, store: Store, frame: StoredFrame, width: int) -> bytes | None:
        preview = previews.of_frame(store, frame.id)
        if preview and width == previews.PREVIEW_WIDTH:
            return preview
        rgb = images.kept(store, frame)
        if rgb is None:
            if not (other := preview or self._rebuilt(frame)):
                return None
            rgb = np.asarray(Image.open(io.BytesIO(other)))
        return previews.to_jpeg(rgb, 88, width=width)

    def _rebuilt(self, frame: StoredFrame) -> bytes | None:
        with self._changed:
            if frame not in self._made:
                self._asked[frame] = time.monotonic()
                self._changed.notify()
                self.expect()
                return None
            if not self._made[frame]:
                del self._made[frame]
                raise FlcsError(
                    "This frame could not be rebuilt. `flcs-server verify --decode` finds the cause."
                )
            return self._made[frame]

    def _next(self, timeout: float) -> StoredFrame | None:
        """The frame asked for last: one who scrubs has lost interest in the others."""
        with self._changed:
            self._asked = {
                frame: at for frame, at in self._asked.items() if at > time.monotonic() - _PATIENCE_S
            }
            self._changed.wait_for(lambda: self._asked, timeout)
            return max(self._asked, key=self._asked.__getitem__, default=None)

    def _work(self) -> None:
        """The worker is started when it is needed, and ended when it is idle or failing."""
        while self._expected.wait():
            with closing(open_pool(1)) as pool:
                while (frame := self._next(IDLE_S)) and self._make(pool, frame):
                    pass
                with self._changed:
                    if not self._asked:
                        self._expected.clear()

    def _make(self, pool: Pool, frame: StoredFrame) -> bool:
        try:
            with Store(self._data) as store:
                packets = Packets(store)
                pipeline, wanted = Pipeline(packets, pool), packets.wanted([frame], packets.as_made)
                ((_, png),) = pipeline.results(pipeline.orders(wanted, lambda _: images.png_of))
            if isinstance(png, FlcsError):
                raise png
        except Exception as error:  # This thread must go on, whatever became of the worker.
            log.error("Frame %d could not be rebuilt. %s", frame.id, error)
            png = b""
        with self._changed:
            self._asked.pop(frame, None)
            self._made = dict([*self._made.items(), (frame, png)][-_REMEMBERED:])
        return bool(png)

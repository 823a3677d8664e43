"""A frame's picture for a browser: from its file, from its preview, or else rebuilt from its packets."""

import io
import os
import subprocess
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image

from flcs_server.crop import previews
from flcs_server.reconstruct import images
from flcs_server.reconstruct.images import image_path
from flcs_server.store import Store, StoredFrame
from flcs_server.web import jobs
from flcs_shared.errors import FlcsError

_REMEMBERED = 16
_PATIENCE_S = 30
_IDLE_S = 120


class Pictures:
    """Each method gives None while the picture is being rebuilt. Asking again keeps that going."""

    def __init__(self, data: Path) -> None:
        self._data = data
        self._changed = threading.Condition()
        self._asked: dict[StoredFrame, float] = {}
        self._made: dict[StoredFrame, bytes] = {}
        threading.Thread(target=self._work, daemon=True).start()

    def png(self, frame: StoredFrame) -> bytes | None:
        with suppress(OSError):
            data = image_path(self._data, frame).read_bytes()
            if data and len(data) == frame.image_bytes:
                return data
        return self._rebuilt(frame)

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
                return None
            if not self._made[frame]:
                del self._made[frame]
                raise FlcsError(
                    "This frame could not be rebuilt. `flcs-server verify --decode` finds the cause."
                )
            return self._made[frame]

    def _next(self, timeout: float | None) -> StoredFrame | None:
        """The frame asked for last: one who scrubs has lost interest in the others."""
        with self._changed:
            self._asked = {
                frame: at for frame, at in self._asked.items() if at > time.monotonic() - _PATIENCE_S
            }
            self._changed.wait_for(lambda: self._asked, timeout)
            return max(self._asked, key=self._asked.__getitem__, default=None)

    def _work(self) -> None:
        """The rebuilder is started when needed, and ended when idle or failing."""
        command = jobs.command("rebuild", self._data)
        while frame := self._next(None):
            with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
                while frame and self._rebuild(child, frame):
                    frame = self._next(_IDLE_S)

    def _rebuild(self, child: "subprocess.Popen[bytes]", frame: StoredFrame) -> bool:
        assert child.stdin and child.stdout
        png = b""
        with suppress(OSError, ValueError):  # The child died.
            os.write(child.stdin.fileno(), b"%d\n" % frame.id)
            png = child.stdout.read(int(child.stdout.readline()))
        with self._changed:
            self._asked.pop(frame, None)
            self._made = dict([*self._made.items(), (frame, png)][-_REMEMBERED:])
        return bool(png)

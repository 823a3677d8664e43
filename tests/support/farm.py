"""A store whose frames are exactly the pictures given: real ingest and observer, with no codec between."""

from collections import Counter
from dataclasses import replace
from unittest import mock

from flcs_server.crop import sites
from flcs_server.ingest.ingest import Ingest
from flcs_server.reconstruct.images import ImageCache, encode_png
from flcs_server.store import Store
from flcs_server.worker.observer import Observer
from flcs_shared.wire.packet import Packet, frame_kind

MIDNIGHT = 1_746_057_600  # 2025-05-01, UTC
HOUR, DAY = 3600, 86_400


class Farm:
    def __init__(self, data):
        self.data, self.store = data, Store(data, create=True)
        self.store.db.execute("PRAGMA synchronous = OFF")
        self.observer = Observer(self.store)
        self._ingest, self._sent = Ingest(self.store), Counter()

    def receive(self, time, node="cam", received=None):
        """A frame that arrives when it is taken, or now if that is past. Its node is on UTC."""
        received = received or max(time, self.store.nodes.named(node).last_stored or 0)
        packet = Packet(frame_kind(True), 1, self._sent[node], time, b"")
        with mock.patch("time.time", lambda: received):
            self._ingest.handle({node: [packet.to_bytes()]})
        if not self._sent[node]:
            sites.put(self.store, node, sites.Site(utc_offset=0))
        self._sent[node] += 1
        return self.store.frames[self.store.frames.ids()[-1]]

    def add(self, rgb, time, node="cam", *, see=True, received=None):
        frame = self.receive(time, node, received)
        (height, width, _), size = rgb.shape, ImageCache(self.store).save(frame, encode_png(rgb))
        made = replace(frame, model="m1", width=width, height=height, image_bytes=size)
        self.store.frames.mark_reconstructed([made])
        frame = self.store.frames[frame.id]
        if see:
            self.observer.see(frame, rgb)
        return frame

"""Looks at each reconstructed frame once: its traits, its previews, and whether the view has changed."""

import time
from collections.abc import Iterable, Sequence
from contextlib import closing

from flcs_server.alerts import record
from flcs_server.alerts.rhythm import usually_light
from flcs_server.alerts.silence import DARK_BY_DAY
from flcs_server.alerts.watch import Change, Watch
from flcs_server.crop import history, previews, regions, sites, traits
from flcs_server.crop.regions import WHOLE, Region
from flcs_server.crop.traits import Light, Reading
from flcs_server.reconstruct.images import Images
from flcs_server.store import Store, StoredFrame
from flcs_shared.images.resize import Rgb
from flcs_shared.storage.sqlite import transaction
from flcs_shared.terminal.console import progress
from flcs_shared.terminal.text import DAY_S

_STEP_S = 0.25


class Observer:
    """Any number may work on one store: what one does twice comes out the same."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._db = store.db
        self._images = Images(store)

    def close(self) -> None:
        self._images.close()

    def see(self, frame: StoredFrame, rgb: Rgb) -> None:
        """Take in a frame whose row already says that it is reconstructed."""
        store, node = self._store, self._store.nodes.id(frame.node)
        named = regions.of_node(store, frame.node)
        whole, *parts = traits.measure(rgb, [region.shape for region in (WHOLE, *named)])
        assert whole is not None
        light, site = Light(whole.light), sites.get(store, frame.node)
        days = previews.wanted(store, node, site, frame.id, frame.time) if light.lit else []
        preview = previews.to_jpeg(rgb, 80, width=previews.PREVIEW_WIDTH) if days else b""
        as_jpeg = previews.jpeg_bytes(rgb, store.frames.packet(frame).body)
        with transaction(self._db):
            known = "SELECT 1 FROM traits WHERE node = ? AND region = 0 AND time = ? AND frame = ?"
            if not self._db.execute(known, (node, frame.time, frame.id)).fetchone():
                self._db.execute(
                    "INSERT INTO sites (node, own_bytes, jpeg_bytes) VALUES (?1, ?2, ?3) "
                    "ON CONFLICT DO UPDATE SET own_bytes = own_bytes + ?2, jpeg_bytes = jpeg_bytes + ?3",
                    (node, frame.bytes, as_jpeg),
                )
            self._write(node, frame, (WHOLE, *named), (whole, *parts))
            previews.keep(store, node, days, frame.id, frame.time, preview)
            self._watch(node, frame, rgb, light, named)
            self._db.execute("DELETE FROM unmeasured WHERE frame = ?", (frame.id,))

    def step(self) -> int:
        """Measure for a moment what is behind. Returns how much was done, which is 0 when nothing is."""
        done, end = 0, time.monotonic() + _STEP_S
        while time.monotonic() < end:
            row = self._db.execute(
                "SELECT node FROM unmeasured UNION ALL "
                "SELECT node FROM regions WHERE after_time NOT NULL LIMIT 1"
            ).fetchone()
            if row:
                done += self.advance(row[0])
            elif history.advance(self._store):
                done += 1
            else:
                break
        return done

    def advance(self, node: int) -> bool:
        """Measure one frame that the node's traits lack. Returns whether there was one."""
        missed = "f.id = (SELECT min(frame) FROM unmeasured WHERE node = ?)"
        for frame in self._store.frames.select(missed, node):
            if (rgb := self._images.get(frame)) is not None:
                self.see(frame, rgb)
            self._db.execute("DELETE FROM unmeasured WHERE frame = ?", (frame.id,))
            return True
        return self._advance_regions(node)

    def _advance_regions(self, node: int) -> bool:
        """New regions go through the history oldest first, in which order lost images are cheap to remake."""
        query = "SELECT id, after_time, after_frame FROM regions WHERE node = ? AND after_time NOT NULL"
        cursors = {row[0]: row[1:] for row in self._db.execute(query, (node,))}
        if not cursors:
            return False
        after = min(cursors.values())
        last = [region for region, cursor in cursors.items() if cursor == after]
        following = "f.node = ? AND (f.time, f.id) > (?, ?) AND f.state = 1 ORDER BY f.time, f.id LIMIT 1"
        frame = next(iter(self._store.frames.select(following, node, *after)), None)
        rgb = self._images.get(frame) if frame else None
        due = [r for r in regions.of_node(self._store, frame.node) if r.id in last] if frame else []
        readings = [] if rgb is None else traits.measure(rgb, [region.shape for region in due])
        with transaction(self._db):
            if frame and readings:
                self._write(node, frame, due, readings)
            reached = (frame.time, frame.id) if frame else (None, None)
            self._db.executemany(
                "UPDATE regions SET after_time = ?, after_frame = ? "
                "WHERE id = ? AND after_time = ? AND after_frame = ?",
                [(*reached, region, *after) for region in last],
            )
        return frame is not None

    def _write(
        self, node: int, frame: StoredFrame, where: Sequence[Region], readings: Sequence[Reading | None]
    ) -> None:
        """A region that was removed while the frame was measured gets no row."""
        self._db.executemany(
            "INSERT OR REPLACE INTO traits SELECT ?1, ?2, ?, ?, ?, ?, ?, ?, ?, ?, ? "
            "WHERE ?2 = 0 OR EXISTS (SELECT 1 FROM regions WHERE id = ?2)",
            [
                (node, region.id, frame.time, frame.id, *reading)
                for region, reading in zip(where, readings, strict=True)
                if reading
            ],
        )

    def _watch(self, node: int, frame: StoredFrame, rgb: Rgb, light: Light, named: Sequence[Region]) -> None:
        row = self._db.execute("SELECT time, frame, state FROM views WHERE node = ?", (node,)).fetchone()
        if row and row[:2] >= (frame.time, frame.id):
            return  # An old frame says nothing of the camera now.
        watch = Watch.from_bytes(row[2]) if row else Watch()
        alerts = [alert.kind for alert in record.open_now(self._store, frame.node)]
        changes: Iterable[Change] = ()
        if light is not Light.DARK:
            changes = watch.see(rgb, light, frame.time, named, alerts)
        elif usually_light(self._store, node, frame.time) or self._dark_all_day(node, frame.time):
            changes = watch.blind(frame.time, DARK_BY_DAY)
        for kind, message, started in changes:
            if started is not None:
                record.begin(self._store, frame.node, kind, started, message)
            elif kind in alerts:
                record.end(self._store, frame.node, kind, frame.time, message)
        self._db.execute(
            "INSERT OR REPLACE INTO views VALUES (?, ?, ?, ?)", (node, frame.time, frame.id, watch.to_bytes())
        )

    def _dark_all_day(self, node: int, now: int) -> bool:
        """Whether the last day's frames are all dark, and span more than any night."""
        first, lit = self._db.execute(
            "SELECT min(time), max(light != 1) FROM traits WHERE node = ? AND region = 0 AND time > ?",
            (node, now - DAY_S),
        ).fetchone()
        return bool(not lit and now - first > 0.9 * DAY_S)


def frames_behind(store: Store, node: str) -> int:
    """How many frames the node's traits still lack."""
    (count,) = store.db.execute(
        "SELECT (SELECT count(*) FROM unmeasured WHERE node = ?1) + "
        "(SELECT count(*) FROM frames WHERE node = ?1 "
        "AND time >= (SELECT min(after_time) FROM regions WHERE node = ?1 AND after_time NOT NULL))",
        (store.nodes.id(node),),
    ).fetchone()
    return int(count)


def catch_up(store: Store, node: str) -> None:
    """Measure all that the node's traits lack, whether or not `listen` is doing the same."""
    node_id = store.nodes.id(node)
    with closing(Observer(store)) as observer:
        while behind := frames_behind(store, node):
            for _ in progress(range(behind), "Measuring"):
                if not observer.advance(node_id):
                    break
    while history.advance(store, node_id):
        pass

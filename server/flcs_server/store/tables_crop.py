"""The tables of regions, traits and alerts. docs/traits.md describes them."""

VERSION_1 = [
    # A region has a polygon (JSON, in fractions of the frame) or a mask (PNG, white inside). Its shape never
    # changes, and its id is never used again. `after_*` is how far its history is measured, NULL once all is.
    """CREATE TABLE regions (
        id INTEGER PRIMARY KEY AUTOINCREMENT, node INTEGER NOT NULL REFERENCES nodes, name TEXT NOT NULL,
        polygon TEXT, after_time INTEGER DEFAULT -1, after_frame INTEGER DEFAULT 0, mask BLOB,
        UNIQUE (node, name))""",
    "CREATE INDEX regions_behind ON regions (node) WHERE after_time IS NOT NULL",
    # Region 0 is the whole frame. The colours are means, `plant` and `pixels` are counts, and `width` is the
    # frame's. A region's series lies in one piece.
    """CREATE TABLE traits (
        node INTEGER NOT NULL, region INTEGER NOT NULL, time INTEGER NOT NULL, frame INTEGER NOT NULL,
        light INTEGER NOT NULL, red REAL NOT NULL, green REAL NOT NULL, blue REAL NOT NULL,
        plant INTEGER NOT NULL, pixels INTEGER NOT NULL, width INTEGER NOT NULL,
        PRIMARY KEY (node, region, time, frame)) WITHOUT ROWID""",
    """CREATE TRIGGER region_removed AFTER DELETE ON regions BEGIN
        DELETE FROM traits WHERE node = old.node AND region = old.id; END""",
    # Frames whose traits are missing or stale, so that neither a crash nor a rebuild leaves one behind.
    "CREATE TABLE unmeasured (frame INTEGER PRIMARY KEY, node INTEGER NOT NULL)",
    """CREATE TRIGGER frame_rebuilt AFTER UPDATE OF state, model, refine ON frames WHEN new.state = 1 BEGIN
        INSERT OR IGNORE INTO unmeasured VALUES (new.id, new.node); END""",
    # `own_bytes` and `jpeg_bytes` are sums over the same frames.
    """CREATE TABLE sites (
        node INTEGER PRIMARY KEY REFERENCES nodes, width_cm REAL, utc_offset REAL,
        own_bytes INTEGER NOT NULL DEFAULT 0, jpeg_bytes INTEGER NOT NULL DEFAULT 0)""",
    # A JPEG of each local day's frame nearest noon, and under day -1 of the latest frame in daylight.
    """CREATE TABLE previews (
        node INTEGER NOT NULL, day INTEGER NOT NULL, frame INTEGER NOT NULL, time INTEGER NOT NULL,
        jpeg BLOB NOT NULL, UNIQUE (node, day))""",
    "CREATE INDEX previews_by_frame ON previews (frame)",
    # What the camera usually sees, as of the frame at (time, frame). One that cannot be read is learned anew.
    """CREATE TABLE views (
        node INTEGER PRIMARY KEY, time INTEGER NOT NULL, frame INTEGER NOT NULL, state BLOB NOT NULL)""",
    """CREATE TABLE alerts (
        id INTEGER PRIMARY KEY, node INTEGER NOT NULL REFERENCES nodes, kind TEXT NOT NULL,
        started REAL NOT NULL, message TEXT NOT NULL, ended REAL, ending TEXT)""",
    "CREATE UNIQUE INDEX alerts_open ON alerts (node, kind) WHERE ended IS NULL",
    "CREATE INDEX alerts_by_node ON alerts (node)",
    # What is still to be told, a row for each channel.
    """CREATE TABLE notices (
        id INTEGER PRIMARY KEY, channel TEXT NOT NULL, alert INTEGER NOT NULL REFERENCES alerts,
        state TEXT NOT NULL, made REAL NOT NULL)""",
]

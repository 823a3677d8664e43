"""The tables of regions, traits and alerts. docs/traits.md describes them."""

LIT = "light IN (0, 4)"
"""Of `traits`: the frame shows the crop, in daylight or under magenta lamps."""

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
    # Each local day's counts and percentiles, with areas as if the view were 1 cm wide.
    """CREATE TABLE tallies (
        node INTEGER NOT NULL, region INTEGER NOT NULL, day INTEGER NOT NULL,
        frames INTEGER NOT NULL, left_out INTEGER NOT NULL, first INTEGER, last INTEGER,
        gcc_90 REAL, rcc_90 REAL, canopy_cover_90 REAL, area_cm2_90 REAL,
        gcc_90_3day REAL, rcc_90_3day REAL, canopy_cover_90_3day REAL, area_cm2_90_3day REAL,
        PRIMARY KEY (node, region, day)) WITHOUT ROWID""",
    # Tallies hold for the three-day periods that end by `until`, in the zone `utc_offset`.
    """CREATE TABLE tallied (
        node INTEGER NOT NULL, region INTEGER NOT NULL, until REAL NOT NULL DEFAULT 0, utc_offset REAL,
        due INTEGER NOT NULL DEFAULT 1, PRIMARY KEY (node, region)) WITHOUT ROWID""",
    "CREATE INDEX tallied_due ON tallied (node) WHERE due",
    """CREATE TRIGGER tally_due AFTER INSERT ON traits BEGIN
        INSERT INTO tallied (node, region) VALUES (new.node, new.region)
        ON CONFLICT (node, region) DO UPDATE SET until = min(until, new.time), due = 1
        WHERE new.time < until OR (NOT due AND new.time >= until + 3 * 86400); END""",
    # Its rows are deleted later, a page at a time, so that nobody waits for them.
    """CREATE TRIGGER region_removed AFTER DELETE ON regions BEGIN
        UPDATE tallied SET due = 1 WHERE node = old.node AND region = old.id; END""",
    # Frames whose traits are missing or stale, so that neither a crash nor a rebuild leaves one behind.
    "CREATE TABLE unmeasured (frame INTEGER PRIMARY KEY, node INTEGER NOT NULL)",
    """CREATE TRIGGER frame_rebuilt AFTER UPDATE OF state, model, refine ON frames WHEN new.state = 1 BEGIN
        INSERT OR IGNORE INTO unmeasured VALUES (new.id, new.node); END""",
    # `own_bytes` and `jpeg_bytes` are sums over the same frames.
    """CREATE TABLE sites (
        node INTEGER PRIMARY KEY REFERENCES nodes, width_cm REAL, utc_offset REAL,
        own_bytes INTEGER NOT NULL DEFAULT 0, jpeg_bytes INTEGER NOT NULL DEFAULT 0)""",
    """CREATE TRIGGER zone_changed AFTER UPDATE OF utc_offset ON sites BEGIN
        UPDATE tallied SET due = 1 WHERE node = new.node AND utc_offset IS NOT new.utc_offset; END""",
    # A JPEG of each local day's frame nearest noon, and under day -1 of the latest frame that is lit.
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

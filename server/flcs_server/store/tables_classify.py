"""The tables of classifiers and their labels. docs/classification.md describes them."""

VERSION_1 = [
    "CREATE TABLE classifiers (id TEXT PRIMARY KEY, data BLOB NOT NULL)",
    # `region` is a name, so that a region keeps its classifier when it is redrawn. '' is the whole frame.
    # NULL is every named region that has no row of its own, or the whole frame of a node without regions.
    """CREATE TABLE attachments (
        node INTEGER NOT NULL REFERENCES nodes, region TEXT, classifier TEXT NOT NULL REFERENCES classifiers,
        file TEXT NOT NULL, since REAL NOT NULL, UNIQUE (node, region))""",
    """CREATE VIEW attached (node, region, name, classifier, file, since) AS
        SELECT a.node, r.id, r.name, classifier, file, since
        FROM attachments a JOIN regions r ON r.node = a.node AND r.name = a.region
        UNION ALL
        SELECT a.node, r.id, r.name, classifier, file, since
        FROM attachments a JOIN regions r ON r.node = a.node WHERE a.region IS NULL
        AND NOT EXISTS (SELECT 1 FROM attachments WHERE node = a.node AND region = r.name)
        UNION ALL
        SELECT node, 0, '', classifier, file, since FROM attachments a WHERE region = '' OR region IS NULL
        AND NOT EXISTS (SELECT 1 FROM regions WHERE node = a.node)
        AND NOT EXISTS (SELECT 1 FROM attachments WHERE node = a.node AND region = '')""",
    # Keyed as `traits` is.
    """CREATE TABLE labels (
        node INTEGER NOT NULL, region INTEGER NOT NULL, time INTEGER NOT NULL, frame INTEGER NOT NULL,
        label TEXT NOT NULL, confidence REAL NOT NULL,
        PRIMARY KEY (node, region, time, frame)) WITHOUT ROWID""",
    # What is measured in daylight, for the first time or again, waits here for its label.
    """CREATE TABLE unlabelled (
        node INTEGER NOT NULL, time INTEGER NOT NULL, frame INTEGER NOT NULL, region INTEGER NOT NULL,
        PRIMARY KEY (node, time, frame, region)) WITHOUT ROWID""",
    """CREATE TRIGGER traits_added AFTER INSERT ON traits
        WHEN new.light = 0 AND EXISTS (SELECT 1 FROM attachments WHERE node = new.node) BEGIN
        INSERT OR IGNORE INTO unlabelled SELECT new.node, new.time, new.frame, new.region FROM attached
        WHERE node = new.node AND region = new.region AND since <= new.time; END""",
    """CREATE TRIGGER labelled_region_removed AFTER DELETE ON regions BEGIN
        DELETE FROM labels WHERE node = old.node AND region = old.id;
        DELETE FROM unlabelled WHERE node = old.node AND region = old.id; END""",
]

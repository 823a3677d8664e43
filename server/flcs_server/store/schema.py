"""The store's tables. Append a step to MIGRATIONS for each new format, and never edit a released one."""

from enum import IntEnum

from flcs_server.store import tables_classify, tables_crop, tables_links, tables_upkeep


class State(IntEnum):
    PENDING = 0
    RECONSTRUCTED = 1
    NEEDS_MODEL = 2
    UNDECODABLE = 3
    NOT_A_FRAME = 4


MIGRATIONS = [
    [
        # The counters are kept by triggers, so that a fleet's status never reads the frames.
        """CREATE TABLE nodes (
            id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, hardware BLOB, enrolment TEXT,
            last_seen REAL, last_stored REAL, health BLOB, health_time REAL,
            received INTEGER NOT NULL DEFAULT 0, reconstructed INTEGER NOT NULL DEFAULT 0,
            needs_model INTEGER NOT NULL DEFAULT 0, undecodable INTEGER NOT NULL DEFAULT 0,
            bytes INTEGER NOT NULL DEFAULT 0, image_bytes INTEGER NOT NULL DEFAULT 0)""",
        # `label` is the id on the wire. `next` and `chain` are what an Ack says. Every sequence under
        # `extent` is stored or in a gap. `announced` is how far the node has said that the stream goes.
        """CREATE TABLE streams (
            id INTEGER PRIMARY KEY, node INTEGER NOT NULL REFERENCES nodes, label INTEGER NOT NULL,
            next INTEGER NOT NULL DEFAULT 0, chain BLOB NOT NULL,
            extent INTEGER NOT NULL DEFAULT 0, announced INTEGER NOT NULL DEFAULT 0,
            last_key INTEGER NOT NULL DEFAULT 0, broken INTEGER NOT NULL DEFAULT -1,
            audits INTEGER NOT NULL DEFAULT 0, UNIQUE (node, label))""",
        "CREATE INDEX streams_unfinished ON streams (node) WHERE announced > extent",
        # A frame's parent is the one before it in the stream whose `chain` is its `base`. So two histories of
        # one stream lie side by side. `time` is `captured`, or `received` if the clock was doubtful.
        """CREATE TABLE frames (
            id INTEGER PRIMARY KEY, node INTEGER NOT NULL REFERENCES nodes,
            stream INTEGER NOT NULL REFERENCES streams, sequence INTEGER NOT NULL,
            base BLOB NOT NULL, chain BLOB NOT NULL, kind INTEGER NOT NULL, flags INTEGER NOT NULL,
            captured INTEGER NOT NULL, received REAL NOT NULL, time INTEGER NOT NULL, bytes INTEGER NOT NULL,
            state INTEGER NOT NULL, problem TEXT, crashes INTEGER NOT NULL DEFAULT 0,
            sampler TEXT, model TEXT, refine INTEGER, width INTEGER, height INTEGER, checksum INTEGER,
            image_bytes INTEGER NOT NULL DEFAULT 0, UNIQUE (stream, sequence, chain))""",
        "CREATE INDEX frames_by_time ON frames (node, time)",
        "CREATE INDEX frames_pending ON frames (node) WHERE state = 0",
        "CREATE INDEX frames_needing_models ON frames (sampler) WHERE state = 2",
        "CREATE INDEX frames_undecodable ON frames (stream, sequence) WHERE state = 3",
        "CREATE INDEX frames_with_images ON frames (id) WHERE image_bytes > 0",
        # Apart from the frames, so that listing those reads no packet.
        "CREATE TABLE packets (frame INTEGER PRIMARY KEY REFERENCES frames, data BLOB NOT NULL)",
        """CREATE TABLE gaps (
            node INTEGER NOT NULL REFERENCES nodes, stream INTEGER NOT NULL REFERENCES streams,
            first INTEGER NOT NULL, end INTEGER NOT NULL, noticed REAL NOT NULL, UNIQUE (stream, end))""",
        "CREATE INDEX gaps_by_node ON gaps (node, noticed)",
        # Of the models for one sampler, a chosen one beats a bundled one, and then the latest wins.
        # One with `chosen` -1 is for the nodes in `rollouts`, and serves others only if none else can.
        """CREATE TABLE models (
            id TEXT PRIMARY KEY, sampler TEXT NOT NULL, chosen INTEGER NOT NULL, rank INTEGER NOT NULL,
            sha256 TEXT NOT NULL, sampler_data BLOB NOT NULL, data BLOB NOT NULL)""",
        """CREATE TABLE problems (
            node INTEGER NOT NULL REFERENCES nodes, kind TEXT NOT NULL, count INTEGER NOT NULL,
            time REAL NOT NULL, text TEXT NOT NULL, PRIMARY KEY (node, kind))""",
        """CREATE TABLE rejects (
            id INTEGER PRIMARY KEY, node INTEGER NOT NULL REFERENCES nodes, received REAL NOT NULL,
            reason TEXT NOT NULL, data BLOB NOT NULL)""",
        "CREATE INDEX rejects_by_node ON rejects (node)",
        "CREATE TABLE scratch (name TEXT PRIMARY KEY, value)",
        """CREATE TRIGGER frame_added AFTER INSERT ON frames WHEN new.state != 4 BEGIN
            UPDATE nodes SET received = received + 1, bytes = bytes + new.bytes, last_stored = new.received
            WHERE id = new.node; END""",
        """CREATE TRIGGER frame_changed AFTER UPDATE OF state, image_bytes ON frames BEGIN
            UPDATE nodes SET
                reconstructed = reconstructed + (new.state = 1) - (old.state = 1),
                needs_model = needs_model + (new.state = 2) - (old.state = 2),
                undecodable = undecodable + (new.state = 3) - (old.state = 3),
                image_bytes = image_bytes + new.image_bytes - old.image_bytes
            WHERE id = new.node; END""",
        *tables_crop.VERSION_1,
        *tables_classify.VERSION_1,
        *tables_upkeep.VERSION_1,
        *tables_links.VERSION_1,
    ],
]

"""The tables of audits and rollouts."""

VERSION_1: list[str] = [
    "CREATE INDEX frames_audits ON frames (id) WHERE kind = 3",
    # `id` is the audit's own row of `frames`, and `frame` that of the frame which it audits, if that is
    # stored. `run` counts each node's runs. `width` and `height` are the picture's, or 0 without one.
    # `due` says that the frame has been rebuilt since `psnr` was measured.
    """CREATE TABLE audits (
        id INTEGER PRIMARY KEY REFERENCES frames, node INTEGER NOT NULL REFERENCES nodes,
        frame INTEGER REFERENCES frames, run INTEGER, held_out INTEGER NOT NULL DEFAULT 0, quality INTEGER,
        width INTEGER NOT NULL DEFAULT 0, height INTEGER NOT NULL DEFAULT 0, due INTEGER NOT NULL DEFAULT 0,
        scorings INTEGER NOT NULL DEFAULT 0, psnr REAL, gain REAL)""",
    "CREATE INDEX audits_by_node ON audits (node)",
    "CREATE INDEX audits_by_frame ON audits (frame)",
    "CREATE INDEX audits_due ON audits (id) WHERE due",
    """CREATE TRIGGER audited_frame_rebuilt AFTER UPDATE OF model, refine ON frames WHEN new.state = 1 BEGIN
        UPDATE audits SET due = 1 WHERE frame = new.id; END""",
    # Each node's rollouts are a stack. `before` is the sampler to which a rollback returns.
    """CREATE TABLE rollouts (
        id INTEGER PRIMARY KEY, node INTEGER NOT NULL REFERENCES nodes, model TEXT NOT NULL REFERENCES models,
        sampler TEXT NOT NULL, before TEXT, time REAL NOT NULL, undone REAL)""",
    "CREATE INDEX rollouts_by_node ON rollouts (node)",
    # The sampler that a node was last told to use. `outcome` is NULL until the node gives its verdict.
    """CREATE TABLE offers (
        serial INTEGER PRIMARY KEY AUTOINCREMENT, node INTEGER NOT NULL UNIQUE REFERENCES nodes,
        sampler TEXT NOT NULL, model TEXT NOT NULL REFERENCES models, size INTEGER NOT NULL,
        sha256 BLOB NOT NULL, sent INTEGER NOT NULL DEFAULT 0, outcome INTEGER)""",
]

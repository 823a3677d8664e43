"""The tables of audits and rollouts. docs/models.md describes what they are for."""

VERSION_1: list[str] = [
    "CREATE INDEX frames_audits ON frames (id) WHERE kind = 3",
    # `id` is the audit's own row of `frames`, and `frame` that of the frame which it audits, if that is
    # stored. `run` is the id of its run's first audit, and NULL if it cannot be read. `width` and `height`
    # are its picture's, or 0. `due` says that the frame has been rebuilt since `psnr` was measured.
    """CREATE TABLE audits (
        id INTEGER PRIMARY KEY REFERENCES frames, node INTEGER NOT NULL REFERENCES nodes,
        frame INTEGER REFERENCES frames, run INTEGER, quality INTEGER,
        width INTEGER NOT NULL DEFAULT 0, height INTEGER NOT NULL DEFAULT 0, due INTEGER NOT NULL DEFAULT 0,
        psnr REAL, gain REAL)""",
    "CREATE INDEX audits_by_node ON audits (node)",
    "CREATE INDEX audits_by_frame ON audits (frame)",
    "CREATE INDEX audits_due ON audits (id) WHERE due",
    """CREATE TRIGGER audited_frame_rebuilt AFTER UPDATE OF model, refine ON frames WHEN new.state = 1 BEGIN
        UPDATE audits SET due = due + 1 WHERE frame = new.id; END""",
    # What each node's latest audits say, so that a fleet's status reads no audit.
    """CREATE TABLE verdicts (
        node INTEGER PRIMARY KEY REFERENCES nodes, psnr REAL NOT NULL, time INTEGER NOT NULL,
        behind INTEGER NOT NULL)""",
    # Each node's rollouts are a stack. `before` is the sampler to which a rollback returns.
    """CREATE TABLE rollouts (
        id INTEGER PRIMARY KEY, node INTEGER NOT NULL REFERENCES nodes,
        model TEXT NOT NULL REFERENCES models, sampler TEXT NOT NULL, before TEXT NOT NULL,
        time REAL NOT NULL, undone REAL)""",
    "CREATE INDEX rollouts_by_node ON rollouts (node)",
    # The sampler that a node is to change to, until it says that it has, or that it cannot.
    """CREATE TABLE offers (
        node INTEGER PRIMARY KEY REFERENCES nodes, serial INTEGER NOT NULL, sampler TEXT NOT NULL,
        model TEXT NOT NULL REFERENCES models, size INTEGER NOT NULL, sha256 BLOB NOT NULL, held INTEGER)""",
]

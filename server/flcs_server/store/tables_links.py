"""The tables of one-way links."""

VERSION_1 = [
    "CREATE TABLE one_way_nodes (node INTEGER PRIMARY KEY REFERENCES nodes)",
    # The latest messages as they came, so that a restart loses no half-received frame. They go by name,
    # since a sender becomes a node only with its first whole packet.
    """CREATE TABLE one_way_messages (
        name TEXT NOT NULL, number INTEGER NOT NULL, data BLOB NOT NULL, PRIMARY KEY (name, number))""",
]

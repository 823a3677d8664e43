"""Checks that the archive is still what was acknowledged."""

from collections.abc import Iterator
from contextlib import closing

from flcs_server.store import State, Store, StoredFrame
from flcs_server.store.models import model_digest
from flcs_shared.errors import ModelError, PacketError
from flcs_shared.terminal.console import progress
from flcs_shared.wire.protocol import extend_chain

_STEP = 1000


def faults(store: Store, *, decode: bool = False) -> Iterator[str]:
    """Each fault in words. With `decode`, every reconstructed frame must also unpack to its checksum."""
    findings = [row[0] for row in store.db.execute("PRAGMA integrity_check")]
    if findings != ["ok"]:
        yield from (f"SQLite: {finding}" for finding in findings)
        return
    for model, digest, *data in store.db.execute("SELECT id, sha256, sampler_data, data FROM models"):
        if model_digest(*data) != digest:
            yield f"Model {model} is damaged. Give its file to `flcs-server add-model`."
    yield from _accounting_faults(store)
    for frame in _all_frames(store, "Checking"):
        if extend_chain(frame.base, store.frames.packet_bytes(frame)) != frame.chain:
            yield f"{_name(frame)} is not the packet that was acknowledged."
    if decode:
        yield from _decoding_faults(store)


def _accounting_faults(store: Store) -> Iterator[str]:
    for (name,) in store.db.execute(
        "SELECT name FROM nodes n WHERE (received, reconstructed) != (SELECT count(*), total(state = 1) "
        "FROM frames WHERE node = n.id AND state != 4)"
    ).fetchall():
        yield f"{name}: its counts do not match its frames."
    for name, label in store.db.execute(
        "SELECT name, label FROM streams s JOIN nodes n ON n.id = s.node WHERE NOT audits AND extent != "
        "(SELECT count(DISTINCT sequence) FROM frames WHERE stream = s.id) + "
        "(SELECT total(end - first) FROM gaps WHERE stream = s.id)"
    ).fetchall():
        yield f"{name}: stream {label:08x} has frames that are neither stored nor in a gap."
    for (model,) in store.db.execute(
        "SELECT DISTINCT model FROM frames WHERE model NOT NULL AND model NOT IN (SELECT id FROM models)"
    ).fetchall():
        yield f"Model {model} is gone, and frames need it. Give its file to `flcs-server add-model`."


def _decoding_faults(store: Store) -> Iterator[str]:
    from flcs_server.reconstruct.chains import Chains

    with closing(Chains(store)) as chains:
        for frame in _all_frames(store, "Decoding"):
            if frame.state == State.RECONSTRUCTED:
                try:
                    if chains.unpack(frame).measurements.checksum != frame.checksum:
                        yield f"{_name(frame)} no longer decodes as it did."
                except (PacketError, ModelError) as error:
                    yield f"{_name(frame)} no longer decodes. {error}"


def _all_frames(store: Store, label: str) -> Iterator[StoredFrame]:
    (last,) = store.db.execute("SELECT coalesce(max(id), 0) FROM frames").fetchone()
    for start in progress(range(0, last + 1, _STEP), f"{label}, in thousands of frames"):
        yield from store.frames.select("f.id >= ? AND f.id < ? ORDER BY f.id", start, start + _STEP)


def _name(frame: StoredFrame) -> str:
    return f"{frame.node}: frame {frame.sequence} (row {frame.id})"

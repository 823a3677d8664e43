"""What the outbox and the store share: transactions, schema versions, and one writer to a folder."""

import fcntl
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from flcs_shared.errors import FlcsError


class StorageError(FlcsError):
    """A database that cannot be opened or written."""

    exit_code = 6


class BusyError(FlcsError):
    """A folder that another process is using."""

    exit_code = 7


@contextmanager
def transaction(db: sqlite3.Connection) -> Iterator[None]:
    """All or nothing, on a connection in autocommit mode. Inside another, it joins that one."""
    if db.in_transaction:
        yield
        return
    with db:
        db.execute("BEGIN IMMEDIATE")
        yield


def version(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def migrate(db: sqlite3.Connection, steps: Sequence[Sequence[str]], path: Path) -> None:
    """Bring `db` up to version len(steps) in one transaction. Step n is the SQL that follows version n."""
    if version(db) == len(steps):
        return
    with transaction(db):
        found = version(db)
        if found > len(steps):
            raise StorageError(
                f"{path} has format {found}, and this release reads up to {len(steps)}. Upgrade flcs."
            )
        for step in steps[found:]:
            for statement in step:
                db.execute(statement)
        db.execute(f"PRAGMA user_version = {len(steps)}")


def error_code(error: sqlite3.Error) -> int:
    """SQLite's primary result code, or 0 for an error that Python raised itself."""
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def is_damage(error: sqlite3.Error) -> bool:
    return error_code(error) in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


@contextmanager
def sole_use(folder: Path, command: str, option: str) -> Iterator[None]:
    """Hold `folder`, which is made if need be. The system lets go of it however the process ends."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (folder / "lock").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BusyError(
                f"Another `{command}` is using {folder}. Stop it, or give this one its own {option} folder."
            ) from None
        yield

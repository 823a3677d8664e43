"""A consistent copy of the data folder, made while the server runs."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from flcs_server.access.roster import Access
from flcs_server.store import FILE, Store
from flcs_shared.errors import InputError
from flcs_shared.storage.files import claim_folder, replacing
from flcs_shared.storage.sqlite import StorageError


def back_up(store: Store, out: Path) -> int:
    """Make `out` a data folder with the store and the logins. Returns the store's size in bytes.

    Images are left out, as they can be made again. The store takes its name last, so a backup that was cut
    short cannot be taken for a whole one.
    """
    access = Access(store.data).folder
    if out.resolve().is_relative_to(access.resolve()):
        raise InputError(f"A backup cannot lie inside {access}. Give --out a folder on another disk.")
    claim_folder(out)
    out.chmod(0o700)
    try:
        with replacing(out / FILE) as partial:
            partial.unlink(missing_ok=True)
            with closing(sqlite3.connect(partial)) as copy:
                store.db.backup(copy)  # One step, so one snapshot. WAL lets ingest write meanwhile.
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            if access.exists():
                shutil.copytree(access, out / access.name, ignore=shutil.ignore_patterns(".*"))
    except (sqlite3.Error, shutil.Error) as error:
        raise StorageError(
            f"Cannot back up to {out} ({error}). Check the free space there, and run `flcs-server verify`."
        ) from error
    return (out / FILE).stat().st_size

"""Folders that a command fills with results."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from flcs_shared.errors import InputError

UNFINISHED = "UNFINISHED.txt"
_NOTICE = "flcs has not finished writing this folder. If it has stopped, delete the folder and start again.\n"


def claim_folder(folder: Path) -> None:
    """Create `folder`, or accept it if it holds only hidden files. Old and new results must never mix."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give --out a new or empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    if _names(folder):
        whose = " of a run that did not finish" if (folder / UNFINISHED).exists() else ""
        raise InputError(
            f"{folder} already holds files{whose}. Give --out a new or empty folder, or empty this one."
        )


@contextmanager
def filling(folder: Path) -> Iterator[None]:
    """Claim `folder`. A notice lies in it until the block ends well, so a part never passes for the whole."""
    claim_folder(folder)
    notice = folder / UNFINISHED
    try:
        notice.write_text(_NOTICE)
        yield
    except BaseException:
        if _names(folder) == [UNFINISHED]:
            notice.unlink()
        raise
    notice.unlink(missing_ok=True)


def _names(folder: Path) -> list[str]:
    return [entry.name for entry in folder.glob("[!.]*")]

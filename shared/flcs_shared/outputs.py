"""Folders that a command fills with results."""

from pathlib import Path

from flcs_shared.errors import InputError


def claim_folder(folder: Path) -> None:
    """Create `folder`, or accept it if it holds only hidden files. Old and new results must never mix."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give --out a new or empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    if any(not entry.name.startswith(".") for entry in folder.iterdir()):
        raise InputError(
            f"{folder} already holds files. Give --out a new or empty folder, or empty this one."
        )

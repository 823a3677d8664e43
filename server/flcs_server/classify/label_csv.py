"""A CSV of image files and their labels, as people and spreadsheets save it."""

import csv
import io
import re
import unicodedata
from pathlib import Path

from flcs_shared.errors import InputError
from flcs_shared.images.files import SUFFIXES
from flcs_shared.storage.files import read_text
from flcs_shared.terminal.console import say

_MAX_BYTES = 30_000_000
_MAX_COLUMNS = 1000
_INVISIBLE = re.compile(
    r"[\0-\x08\x0e-\x1f\x7f-\x84\x86-\x9f\xad\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff]"
)
_LABEL_HEADINGS = ("label", "labels", "class", "category")

_Row = tuple[int, list[str]]  # a line's number and its cells


def tidy(label: str) -> str:
    """Labels that look the same are the same."""
    return " ".join(_INVISIBLE.sub("", unicodedata.normalize("NFC", label)).split())


def read_sheet(path: Path, images: Path | None = None, column: str | None = None) -> dict[Path, str]:
    """Each labelled file and its label. Names are relative to `images`, or else to the sheet's folder."""
    rows = _rows(path)
    first, at = next(
        (index, at)
        for index, (_, cells) in enumerate(rows)
        for at, cell in enumerate(cells)
        if _is_image(cell)
    )
    headings = next((cells for _, cells in reversed(rows[:first]) if sum(map(bool, cells)) > 1), [])
    label_at = _label_column(path, headings, rows[first:], at, column)
    found: dict[Path, str] = {}
    spellings: dict[str, str] = {}
    blank = 0
    for line, cells in rows[first:]:
        name, label = _cell(cells, at), tidy(_cell(cells, label_at))
        if not _is_image(name):
            if cells != headings:
                say(f"Skipped line {line} of {path}, which names no image.")
            continue
        if len(cells) > len(headings) > 0 and any(cells[len(headings) :]) and label_at == len(headings) - 1:
            raise InputError(
                f"Line {line} of {path} has more cells than the heading. Put its label in quotes."
            )
        if "\n" in _cell(cells, label_at) and any(map(_is_image, re.split(r"[,;\t\n]", cells[label_at]))):
            raise InputError(f"A quotation mark before line {line} of {path} is never closed. Close it.")
        file = (images or path.parent) / name.replace("\\", "/")
        if not label:
            blank += 1
        elif not file.is_file():
            raise InputError(
                f"Line {line} of {path} names {name!r}, but there is no {file}. "
                "Correct the name, or give the images' folder with --images."
            )
        elif found.setdefault(file, label) != label:
            raise InputError(
                f"Line {line} of {path} labels {name} {label!r}, after {found[file]!r}. Keep one."
            )
        elif (earlier := spellings.setdefault(label.casefold(), label)) != label:
            raise InputError(
                f"Line {line} of {path} has the label {label!r}, and an earlier line {earlier!r}. "
                "Spell them alike, or make them differ by more than capitals."
            )
    if blank:
        say(f"Skipped {blank} images that have no label in {path}.")
    return found


def _rows(path: Path) -> list[_Row]:
    """The rows that are not empty, split at whichever delimiter sets the most image names apart."""
    text, readings = read_text(path, _MAX_BYTES), []
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in cells[:_MAX_COLUMNS]]) for cells in reader]
        except csv.Error as error:
            raise InputError(
                f"Line {reader.line_num} of {path} is not CSV ({error}). Save it again."
            ) from None
        readings.append([row for row in rows if any(row[1])])

    def merit(rows: list[_Row]) -> tuple[int, int]:
        parted = [cells for _, cells in rows if len(cells) > 1]
        return sum(any(map(_is_image, cells)) for cells in parted), len(parted)

    if not merit(best := max(readings, key=merit))[0]:
        raise InputError(
            f"{path} has no row with an image's file name and a label. "
            "Give it rows such as pot1.jpg,basil under the heading file,label."
        )
    return best


def _label_column(path: Path, headings: list[str], rows: list[_Row], files: int, wanted: str | None) -> int:
    names = [tidy(heading).casefold() for heading in headings]
    listed = f" ({', '.join(heading for heading in headings if heading)[:200]})" if headings else ""
    for name in [tidy(wanted).casefold()] if wanted else _LABEL_HEADINGS:
        if names.count(name) > 1:
            raise InputError(f"{path} has two columns called {name!r}. Rename one.")
        if name in names:
            return names.index(name)
    if wanted:
        raise InputError(f"{path} has no column {wanted!r}{listed}. Correct --column or the heading.")
    images = (cells for _, cells in rows if _is_image(_cell(cells, files)))
    filled = {at for cells in images for at, cell in enumerate(cells) if cell and at != files}
    if not filled:
        raise InputError(f"{path} has no labels. Put one beside each file name.")
    if len(filled) > 1:
        raise InputError(
            f"Cannot tell which column of {path}{listed} holds the labels. "
            "Head it `label`, or name it with --column."
        )
    if heading := _cell(headings, at := filled.pop()):
        say(f"Taking the labels from the column {heading!r} of {path}.")
    return at


def _cell(cells: list[str], at: int) -> str:
    """Less the apostrophe that keeps a spreadsheet from running it, as `predict` writes."""
    return re.sub(r"^'(?=[-=+@])", "", cells[at]) if at < len(cells) else ""


def _is_image(cell: str) -> bool:
    return "." + cell.rpartition(".")[2].lower() in SUFFIXES and "." in cell

"""Finds when an image was taken, from its name, its EXIF or its folders."""

import os
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, tzinfo
from pathlib import Path

from PIL import ExifTags

from flcs_shared.errors import InputError
from flcs_shared.images.files import open_image

_STAMP = re.compile(
    r"(?<!\d)((?:19|20)\d\d)[-_./]?(\d\d)[-_./]?(\d\d)"
    r"(?:T| at |[-_ /]{1,2}(?!\d{4}(?!\d)))?"  # four digits on their own may be a counter, not a time
    r"(\d\d)[-_.:h]?(\d\d)(?:[-_.:m]?(\d\d)(?:\.\d+|\d{3})?)?(?!\d)(Z(?![a-z])|\+\d\d:?\d\d(?!\d))?"
)
_UNIX_STAMP = re.compile(r"(?<![0-9a-zA-Z])(1[3-9]\d{8})(?:\d{3})?(?![0-9a-zA-Z])")


def capture_time(path: Path, zone: tzinfo | None = None) -> datetime | None:
    """When the image was taken, in UTC: from its name, else its EXIF, else its date folders.

    A name with no zone takes that of an EXIF time that agrees with it. Any other time with none is taken to
    be in `zone`, or else in this machine's local time.
    """
    if named := _stamp_time(path.stem):
        exif = None if named.tzinfo else _exif_time(path)
        agrees = exif and abs(exif.replace(tzinfo=None) - named) < timedelta(minutes=1)
        return _in_utc(named, (exif.tzinfo if exif and agrees else None) or zone)
    if unix := _UNIX_STAMP.search(path.stem):
        return datetime.fromtimestamp(int(unix[1]), UTC)
    folders = Path(os.path.abspath(path)).parts[-4:-1]  # noqa: PTH100 (a link keeps its own folders)
    time = _exif_time(path) or _stamp_time("/".join((*folders, path.stem)))
    return _in_utc(time, zone) if time else None


def _in_utc(time: datetime, assumed: tzinfo | None) -> datetime | None:
    with suppress(ValueError, OverflowError):
        return time.replace(tzinfo=time.tzinfo or assumed).astimezone(UTC)
    return None


def _stamp_time(text: str) -> datetime | None:
    for match in _STAMP.finditer(text):
        year, month, day, hour, minute, second, zone = match.groups()
        with suppress(ValueError):
            stamp = f"{year}-{month}-{day}T{hour}:{minute}:{second or '00'}{zone or ''}"
            return datetime.fromisoformat(stamp)
    return None


def _exif_time(path: Path) -> datetime | None:
    with suppress(InputError, ValueError, OverflowError), open_image(path) as image:
        exif = image.getexif()
        detail = exif.get_ifd(ExifTags.IFD.Exif)
        stamp = detail.get(ExifTags.Base.DateTimeOriginal) or exif.get(ExifTags.Base.DateTime)
        zone = str(detail.get(ExifTags.Base.OffsetTimeOriginal, "")).strip("\0 :")
        text = str(stamp).strip("\0 ").replace(":", "-", 2) + zone
        return datetime.fromisoformat(text)
    return None

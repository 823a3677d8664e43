"""Arguments that the codec's benchmark scripts share."""

import argparse
from pathlib import Path

from flcs_shared.errors import InputError
from flcs_shared.images.resize import parse_size


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    arguments.add_argument(
        "data", type=Path, help="a folder with timelapse/SITE/{test,night}, and perhaps field/CLIP"
    )
    arguments.add_argument("--model", type=Path, help="default: the starter")
    arguments.add_argument("--sites", nargs="+", metavar="SITE", help="default: all")
    arguments.add_argument("--size", type=parse_size, default=(640, 480), metavar="WxH")
    return arguments


def site_folders(options: argparse.Namespace) -> dict[str, Path]:
    found = {test.parent.name: test.parent for test in sorted(options.data.glob("timelapse/*/test"))}
    names = options.sites or list(found)
    if not names or not set(names) <= set(found):
        raise InputError(f"{options.data} lacks timelapse/SITE/test. Its sites are: {list(found)}.")
    return {name: found[name] for name in names}


def clip_folders(options: argparse.Namespace) -> dict[str, Path]:
    """Each site's test clip, and each clip from the field."""
    found = {test.parent.name: test for test in sorted(options.data.glob("timelapse/*/test"))}
    found |= {clip.name: clip for clip in sorted(options.data.glob("field/*/"))}
    if not found or not set(options.sites or ()) <= set(found):
        raise InputError(f"{options.data} lacks such a clip. Its clips are: {list(found)}.")
    return {name: found[name] for name in options.sites or found}

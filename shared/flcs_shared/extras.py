"""Optional dependencies: say how to install one that is missing, and why one that is there does not load."""

import shlex
import sys
from importlib.util import find_spec
from pathlib import Path
from traceback import walk_tb

from flcs_shared.errors import FlcsError

# The modules that show each extra to be installed.
_SERVER = ("torch", "amqtt", "cryptography", "onnx", "cv2", "av", "fastapi", "uvicorn", "sklearn")
EXTRAS = {
    "usb": ("cv2", "av"),
    "heic": ("pillow_heif",),
    "onnx": ("onnxruntime",),
    "server": _SERVER,
    "bench": (*_SERVER, "matplotlib", "skimage", "pywt"),
    "ray": (*_SERVER, "ray"),
}


class MissingExtraError(FlcsError):
    """A feature whose optional dependencies are not installed."""


def require(extra: str, *modules: str) -> None:
    """Raise unless the top-level `modules` (by default, all that `extra` brings) are there. Imports none."""
    missing = [module for module in modules or EXTRAS[extra] if find_spec(module) is None]
    if missing:
        raise MissingExtraError(
            f"This needs the '{extra}' extra (missing: {', '.join(missing)}). {install_hint(extra)}"
        )


def import_failure(library: str, error: Exception) -> str:
    """For a library that is installed and raised `error` as it was imported."""
    return (
        f"{library} does not load ({type(error).__name__}: {' '.join(str(error).split())}). Usually it lacks "
        "a system library, or was built for another numpy: install it again, on a Pi with "
        "deploy/install-pi.sh."
    )


def failed_library(error: Exception) -> str | None:
    """The library that was being imported when `error` was raised, if one was."""
    for frame, _ in walk_tb(error.__traceback__):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if frame.f_code.co_name == "<module>" and not package.startswith(("flcs", "__main__")):
            return str(package)
    return (error.name or "A library") if isinstance(error, ImportError) else None


def install_hint(extra: str) -> str:
    """The install command. It names a checkout, since a package called flcs on an index is not this one."""
    pip = f"{shlex.quote(sys.executable)} -m pip install"
    checkout = Path(__file__).resolve().parents[2]
    if (checkout / "shared" / "flcs_shared").is_dir():
        return f"Install it with: {pip} -e {shlex.quote(f'{checkout}[{extra}]')}"
    return f'In your flcs checkout, run: {pip} ".[{extra}]"'

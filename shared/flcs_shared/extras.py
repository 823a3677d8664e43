"""Optional dependencies: say how to install one that is missing."""

import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

from flcs_shared.errors import FlcsError

# The modules that show each extra to be installed.
_SERVER = ("torch", "amqtt", "cryptography", "onnx", "cv2", "av", "fastapi", "uvicorn", "sklearn")
EXTRAS = {
    "usb": ("cv2",),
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


def install_hint(extra: str) -> str:
    """The install command. It names a checkout, since a package called flcs on an index is not this one."""
    pip = f"{shlex.quote(sys.executable)} -m pip install"
    checkout = Path(__file__).resolve().parents[2]
    if (checkout / "shared" / "flcs_shared").is_dir():
        return f"Install it with: {pip} -e {shlex.quote(f'{checkout}[{extra}]')}"
    return f'In your flcs checkout, run: {pip} ".[{extra}]"'

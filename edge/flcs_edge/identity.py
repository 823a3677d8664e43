"""Who a node is: a hardware id that does not travel with its SD card, and its enrolment."""

import hashlib
import os
import re
import socket
from contextlib import suppress
from pathlib import Path

from flcs_shared.mqtt.enrolment import Enrolment
from flcs_shared.mqtt.topics import check_node_name
from flcs_shared.storage.files import make_private_folder, write_private

ENROLMENT_FILE = "enrolment.json"
SAMPLER_FILE = "enrolled-sampler.npz"
NAME_FILE = "first-name"


def hardware_id(root: Path = Path("/")) -> str:
    """16 hex digits. A container or virtual machine, which has no lasting hardware, sets FLCS_HARDWARE_ID."""
    mark = os.environ.get("FLCS_HARDWARE_ID") or _mark(root)
    return hashlib.sha256(b"flcs hardware " + os.fsencode(mark)).hexdigest()[:16]


def machine_name() -> str:
    return f"node-{hardware_id()[:8]}"


def default_node(state: Path, camera: str, source: Path | None) -> str:
    """The machine's name and a mark of the camera or source, so that no two cameras share a node.

    A state folder of 0.1.0 keeps the machine's name alone. A replay keeps the name that its state folder
    began with, so that a renamed or further folder joins the same node.
    """
    machine = machine_name()
    if _is_used(state) and not (state / NAME_FILE).exists():
        return machine
    if source and re.fullmatch(rf"{machine}(-[0-9a-f]{{6}})?", first := _read(state / NAME_FILE)):
        return first
    seen = os.path.realpath(source) if source else re.sub("://.*@", "://", camera)  # A login may change.
    return f"{machine}-{hashlib.sha256(os.fsencode(hardware_id() + seen)).hexdigest()[:6]}"


def begin_state(state: Path, node: str) -> None:
    """Note the name with which a new state folder begins. Call it before the outbox is made."""
    if not _is_used(state):
        state.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_private(state / NAME_FILE, node.encode())


def _is_used(state: Path) -> bool:
    return os.path.lexists(state / "outbox.db")


def _mark(root: Path) -> str:
    """The board's serial number, else a built-in network port's address, else the system's own id."""
    ports = [
        port / "address"
        for port in sorted(root.glob("sys/class/net/*"))
        if (port / "device").exists()
        and "/usb" not in str(port.resolve())  # a modem or dongle may be swapped
        and _read(port / "addr_assign_type") == "0"  # burned in, not made up at boot
    ]
    for path in (root / "sys/firmware/devicetree/base/serial-number", *ports, root / "etc/machine-id"):
        if (mark := _read(path)).strip("0:"):
            return mark
    return socket.gethostname()


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace").strip("\0\n ")
    return ""


def install(file: Path, state: Path) -> Enrolment:
    """Check the whole file, then install it in place of any earlier one. Waiting frames are left alone."""
    from flcs_shared.codec.sampler import Sampler

    enrolment = Enrolment.read(file)
    check_node_name(enrolment.node)
    Sampler.from_bytes(enrolment.sampler)
    make_private_folder(state)
    write_private(state / SAMPLER_FILE, enrolment.sampler)
    enrolment.write(state / ENROLMENT_FILE)
    return enrolment


def installed(state: Path) -> Enrolment | None:
    path = state / ENROLMENT_FILE
    return Enrolment.read(path) if path.exists() else None

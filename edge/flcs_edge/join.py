"""The enrolment in a node's state folder."""

from pathlib import Path

from flcs_shared.enrolment import Enrolment
from flcs_shared.files import make_private_folder, write_private
from flcs_shared.topics import check_node_name

ENROLMENT_FILE = "enrolment.json"
SAMPLER_FILE = "enrolled-sampler.npz"


def install(file: Path, state: Path) -> Enrolment:
    """Check the whole file, then install it in place of any earlier one. Waiting frames are left alone."""
    from flcs_shared.sampler import Sampler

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

"""The sampler file, at each of its layers: zip, array headers, and values.

The file is too large to mutate whole, so an input is an edit of the starter: layer, member, offset, and the
bytes to write there. The checksums of the layers around the edit are repaired.
"""

import io
import struct
import zipfile
from collections.abc import Iterator

import numpy as np
from body_target import SAMPLER, scene

from flcs_shared.codec.encoder import Encoder
from flcs_shared.codec.sampler import Sampler
from flcs_shared.codec.unpack import Unpacker
from flcs_shared.errors import ModelError
from flcs_shared.storage import npz

_EDIT = struct.Struct("<BBi")
_FILE = SAMPLER.to_bytes()
_NAMES = sorted(SAMPLER.arrays)


def _members(arrays: npz.Arrays) -> dict[str, bytes]:
    members = {}
    digest = np.frombuffer(bytes.fromhex(npz.digest(arrays)), np.uint8)
    for name, array in {**arrays, "digest": digest}.items():
        np.save(buffer := io.BytesIO(), array)
        members[name] = buffer.getvalue()
    return members


_MEMBERS = _members(SAMPLER.arrays)


def seeds() -> Iterator[bytes]:
    yield _EDIT.pack(0, 0, 0) + _FILE[:200]
    yield _EDIT.pack(0, 0, -700) + _FILE[-700:]
    for number, name in enumerate(_NAMES):
        yield _EDIT.pack(1, number, 0) + _MEMBERS[name][:128]
        yield _EDIT.pack(2, number, 0) + SAMPLER.arrays[name].tobytes()[:32]


def check(data: bytes) -> None:
    if len(data) < _EDIT.size:
        return
    layer, number, offset = _EDIT.unpack_from(data)
    name = _NAMES[number % len(_NAMES)]

    def edited(original: bytes) -> bytes:
        at = offset % len(original)
        patch = data[_EDIT.size :][: len(original) - at]
        return original[:at] + patch + original[at + len(patch) :]

    if layer % 3 == 0:
        file = edited(_FILE)
    elif layer % 3 == 1:
        file = _zipped(_MEMBERS | {name: edited(_MEMBERS[name])})
    else:
        array = SAMPLER.arrays[name]
        array = np.frombuffer(edited(array.tobytes()), array.dtype).reshape(array.shape)
        file = _zipped(_members(SAMPLER.arrays | {name: array}))
    try:
        sampler = Sampler.from_bytes(file)
    except ModelError:
        return
    if sampler.id != SAMPLER.id:  # A sampler that loads must also work, however badly it compresses.
        encoder, unpacker = Encoder(sampler), Unpacker(sampler)
        for frame in range(2):
            coded = encoder.encode(scene(frame))
            unpacker.unpack(coded.body, key=coded.key)


def _zipped(members: dict[str, bytes]) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        for name, content in members.items():
            file.writestr(f"{name}.npy", content)
    return buffer.getvalue()

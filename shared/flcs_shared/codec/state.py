"""What the encoder remembers between frames, and its form on disk."""

import io
import struct
import zlib
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass

import numpy as np

from flcs_shared.codec.body import FrameFormat
from flcs_shared.codec.layout import ROWS, Shorts
from flcs_shared.codec.slices import SliceState
from flcs_shared.errors import ChainError

HEAD = "encoder"  # the name of the part that changes with every frame
_VERSION = 1
_HEADER = struct.Struct("<B8sHHBBH")


@dataclass(frozen=True)
class CodecState:
    format: FrameFormat
    age: int  # frames since the key frame, that one included
    states: list[SliceState]

    def save(self, parts: MutableMapping[str, bytes]) -> None:
        """Bring a stream's saved parts up to date. Parts that have not changed are not written again."""
        parts[HEAD] = self.to_bytes()

    @classmethod
    def load(cls, parts: Mapping[str, bytes], sampler_id: str) -> "CodecState":
        """Read the head now, and any other part when a frame needs it. Either may raise ChainError."""
        return cls.from_bytes(parts.get(HEAD, b""), sampler_id)

    def to_bytes(self) -> bytes:
        form = self.format
        out = io.BytesIO()
        packer = zlib.compressobj(1, strategy=zlib.Z_RLE)
        header = _HEADER.pack(
            _VERSION, bytes.fromhex(form.sampler_id), form.width, form.height, *form.slices, self.age
        )
        out.write(packer.compress(header))
        for state in self.states:
            rows = np.vstack([state.last, state.bg_delta, state.vectors, state.history])
            out.write(packer.compress(_split(rows)))
        out.write(packer.flush())
        return out.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes, sampler_id: str) -> "CodecState":
        reader = zlib.decompressobj()

        def take(count: int) -> bytes:
            return reader.decompress(reader.unconsumed_tail, count)

        try:
            version, sampler, width, height, down, across, age = _HEADER.unpack(
                reader.decompress(data, _HEADER.size)
            )
            form = FrameFormat(sampler.hex(), width, height, (down, across))
            if version != _VERSION or form.sampler_id != sampler_id or form.fault():
                raise ValueError("it belongs to another sampler or version")
            states = []
            for tile in form.tiles:
                shape = (2 * ROWS + 5, tile.grid[0] * tile.grid[1])
                rows = _join(take(2 * shape[0] * shape[1])).reshape(shape)
                states.append(SliceState(*np.split(rows, [ROWS, 2 * ROWS, 2 * ROWS + 2])))
            if take(1) or not reader.eof:
                raise ValueError("it has the wrong length")
        except (zlib.error, struct.error, ValueError) as error:
            raise ChainError(
                f"the encoder's saved state is unusable ({error}); a key frame restarts it"
            ) from error
        return cls(form, age, states)


def _split(values: Shorts) -> bytes:
    """Low bytes, then high bytes, of values folded to be positive: small values then compress well."""
    folded = ((values << 1) ^ (values >> 15)).view(np.uint16)
    return folded.astype(np.uint8).tobytes() + (folded >> 8).astype(np.uint8).tobytes()


def _join(data: bytes) -> Shorts:
    low, high = np.frombuffer(data, np.uint8).reshape(2, -1)
    folded = high.astype(np.uint16) << 8 | low
    values: Shorts = ((folded >> 1) ^ -(folded & 1)).view(np.int16)
    return values

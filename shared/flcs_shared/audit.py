"""The body of an audit packet: what the camera saw in one frame. docs/formats.md is the specification."""

import io
from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from flcs_shared.body import MAX_PIXELS, MAX_SIDE, MIN_SIDE
from flcs_shared.errors import PacketError
from flcs_shared.fields import Reader, pack_fields, varint
from flcs_shared.layout import Pixels
from flcs_shared.sketch import sketched_psnr

ENVELOPE_BYTES = 56
"""The most that an audit's packet holds beside its sketch and JPEG."""

_FRAME, _PLACE, _QUALITY, _SKETCH, _JPEG = range(1, 6)
_MAX_SKETCH_BYTES = 1 << 14


@dataclass(frozen=True)
class Audit:
    stream: int
    sequence: int
    check: bytes
    """The CRC of the frame's packet. It tells apart two histories of a stream, and seeds the sketch."""
    place: int
    """How many frames of its run came before this one."""
    quality: int
    """The node's setting."""
    sketch: bytes = field(repr=False)
    jpeg: bytes = field(default=b"", repr=False)
    """The frame, or as large a part of it as there was room for."""

    def to_bytes(self) -> bytes:
        fields = {
            _FRAME: self.stream.to_bytes(4, "big") + varint(self.sequence) + self.check,
            _PLACE: varint(self.place),
            _QUALITY: varint(self.quality),
            _SKETCH: self.sketch,
        }
        return pack_fields(fields | ({_JPEG: self.jpeg} if self.jpeg else {}))

    @classmethod
    def from_bytes(cls, body: bytes) -> "Audit":
        fields = Reader(body).fields()
        frame, place, quality = (Reader(fields.get(tag, b"")) for tag in (_FRAME, _PLACE, _QUALITY))
        sketch = fields.get(_SKETCH, b"")
        if len(sketch) % 2 or not 0 < len(sketch) <= _MAX_SKETCH_BYTES:
            raise PacketError(
                "The audit's sketch is missing or of a wrong size. Check that flcs-edge sent it."
            )
        subject = frame.uint(4), frame.varint(), frame.take(4)
        setting = min(max(quality.varint(), 1), 100)
        return cls(*subject, place.varint(), setting, sketch, fields.get(_JPEG, b""))

    def psnr(self, rebuilt: Pixels) -> float:
        """Of a reconstruction of the whole frame, against the camera's own pixels."""
        return sketched_psnr(self.sketch, self.check, rebuilt)

    def picture(self) -> Pixels:
        try:
            with Image.open(io.BytesIO(self.jpeg), formats=["JPEG"]) as image:
                if (
                    image.width * image.height > MAX_PIXELS
                    or not MIN_SIDE <= min(image.size) <= max(image.size) <= MAX_SIDE
                ):
                    raise ValueError("no frame has its size")
                return np.array(image.convert("RGB"))
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            raise PacketError("The audit's picture cannot be read. Check that flcs-edge sent it.") from error

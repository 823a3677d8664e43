"""Images to packets and back: the packets that `flcs-edge encode` writes and `flcs-server decode` reads."""

from datetime import MAXYEAR, MINYEAR, datetime
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from flcs import _checks
from flcs._model import Model, load_model, starter_for
from flcs._sampler import Sampler, load_sampler
from flcs_shared.codec import encoder
from flcs_shared.codec.body import SIZES, is_frame_size, read_format
from flcs_shared.codec.unpack import Measurements, Unpacker
from flcs_shared.errors import ChainError, FrameTooLargeError, InputError, PacketError
from flcs_shared.images.resize import Rgb
from flcs_shared.wire.packet import MAX_TIME, Packet, new_stream


class Encoder:
    """Codes one camera's frames in order. Keep it for the next frame, which it predicts from the last."""

    def __init__(
        self,
        sampler: Sampler | None = None,
        *,
        quality: int = encoder.DEFAULT_QUALITY,
        plant_quality: int | None = None,
        key_interval: int = encoder.DEFAULT_KEY_INTERVAL,
    ) -> None:
        self.sampler = load_sampler() if sampler is None else _checks.instance("sampler", sampler, Sampler)
        self._encoder = encoder.Encoder(
            self.sampler._inner,
            quality=_checks.whole("quality", quality, 1),
            plant_quality=None if plant_quality is None else _checks.whole("plant_quality", plant_quality, 1),
            key_interval=_checks.whole("key_interval", key_interval, 1),
        )
        self._stream, self._sequence = new_stream(), 0

    def encode(
        self,
        rgb: ArrayLike,
        *,
        time: datetime | float | None = None,
        key: bool = False,
        max_bytes: int | None = None,
    ) -> bytes:
        """The packet of uint8 pixels [height, width, 3]. A call that fails changes nothing.

        `time` is when the frame was taken, by default now. `key` makes a key frame, which decodes with no
        earlier packet. The frame gets coarser until its packet fits `max_bytes`.
        """
        pixels = _checks.image(rgb)
        if pixels.dtype != np.uint8:
            raise InputError(
                f"`rgb` must be uint8, not {pixels.dtype}. Scale it to 0..255, round it and convert it.",
                "rgb",
            )
        height, width, _ = pixels.shape
        if not is_frame_size(width, height):
            raise InputError(f"`rgb` is {width}x{height}, and must have {SIZES}. Scale or crop it.", "rgb")
        try:
            packet = encoder.pack_frame(
                self._encoder,
                pixels,
                stream=self._stream,
                sequence=self._sequence,
                time=_seconds(datetime.now() if time is None else time),
                key=key,
                max_bytes=None if max_bytes is None else _checks.whole("max_bytes", max_bytes, 1),
            )
        except FrameTooLargeError:  # Its remedy is the commands' `size`, and an Encoder does not scale.
            room = "a packet" if max_bytes is None else f"{max_bytes:,} bytes"
            raise FrameTooLargeError(
                f"The frame does not fit in {room} even at the lowest quality. "
                "Raise `max_bytes`, or scale the image down.",
                "max_bytes",
            ) from None
        self._sequence += 1
        return packet.to_bytes()


class Decoder:
    """Decodes one Encoder's packets in order. A packet that is refused changes nothing.

    With no `model`, it is the starter, with the sampler of whichever release made the packets.
    """

    def __init__(self, model: Model | None = None) -> None:
        self._bundled = model is None
        self.model = load_model() if model is None else _checks.instance("model", model, Model)
        self._unpacker = Unpacker(self.model.sampler._inner)
        self._stream: int | None = None
        self._next = 0

    def decode(self, packet: bytes, *, refine: int | None = None) -> Rgb:
        """The frame as uint8 [height, width, 3], after `refine` steps. By default the model chooses."""
        steps = None if refine is None else _checks.whole("refine", refine)
        return self.model.reconstruct([self.unpack(packet)], steps)[0]

    def unpack(self, packet: bytes) -> Measurements:
        """The first half of `decode`: the measurements, for `Model.reconstruct` or `Model.problem`."""
        frame = _parse(packet)
        ours = frame.stream == self._stream
        if ours and frame.sequence < self._next:
            raise ChainError(
                f"Frame {frame.sequence} is repeated or late: this Decoder is at frame {self._next - 1}. "
                "Skip it, or start a new Decoder at a key frame."
            )
        if not frame.key and not ours:
            raise ChainError(
                f"Frame {frame.sequence} is predicted, and this Decoder is not following its Encoder. "
                "Start at a key frame, and keep a Decoder for each Encoder."
            )
        if not frame.key and frame.sequence > self._next:
            raise ChainError(
                f"Frame {frame.sequence} came before frame {self._next}, which it depends on. "
                "Decode the packets in order, or go on from the next key frame."
            )
        model, unpacker = self.model, self._unpacker
        if frame.key and self._bundled and (needed := read_format(frame.body).sampler_id) != model.sampler.id:
            model = starter_for(needed) or model
            unpacker = Unpacker(model.sampler._inner)
        measurements = unpacker.unpack(frame.body, key=frame.key)
        self.model, self._unpacker = model, unpacker
        self._stream, self._next = frame.stream, frame.sequence + 1
        return measurements


def _parse(packet: bytes) -> Packet:
    if not isinstance(packet, bytes | bytearray | memoryview):
        raise InputError(f"`packet` must be bytes, not {type(packet).__name__}.", "packet")
    data = bytes(packet)
    if data[:1] in (b"\xa0", b"\xb0", b"\xa1", b"\xa2"):  # docs/formats.md: fragments and one-way messages
        raise PacketError("This is only a piece of a packet. flcs-server decode joins a folder of pieces.")
    frame = Packet.from_bytes(data)
    if not frame.is_frame:
        raise PacketError(f"The packet holds no frame: its type is {frame.kind.name.lower()}.")
    return frame


def _seconds(time: datetime | float) -> float:
    # The system cannot place the first and last years of a datetime in the local zone.
    seconds = time.timestamp() if isinstance(time, datetime) and MINYEAR < time.year < MAXYEAR else time
    if not isinstance(seconds, Real) or not 0 <= float(seconds) <= MAX_TIME:
        raise InputError(
            f"`time` must be a datetime or Unix seconds from 1970 to 2105, not {time!r}.", "time"
        )
    return float(seconds)

"""The step from an image to a packet, which `encode`, `capture` and the benchmark share."""

from collections.abc import Mapping

from flcs_edge.encoder import Encoder
from flcs_shared.body import MAX_PIXELS, MAX_SIDE, MIN_SIDE
from flcs_shared.errors import FrameTooLargeError, InputError
from flcs_shared.fragments import largest_packet
from flcs_shared.images import Rgb, Size
from flcs_shared.packet import Flag, Packet, frame_kind, overhead, wire_time
from flcs_shared.symbols import Cut


def check_size(size: Size | None) -> None:
    """Refuse a frame size that the codec lacks before any work is done on it."""
    if size and not (min(size) >= MIN_SIDE and max(size) <= MAX_SIDE and size[0] * size[1] <= MAX_PIXELS):
        raise InputError(
            f"Frames cannot be {size[0]}x{size[1]}. Give a --size with sides of {MIN_SIDE} to {MAX_SIDE} "
            f"and at most {MAX_PIXELS:,} pixels."
        )


def pack_frame(
    encoder: Encoder,
    rgb: Rgb,
    *,
    stream: int,
    sequence: int,
    time: float,
    key: bool = False,
    max_bytes: int | None = None,
    max_packet: int | None = None,
    cut: Cut | None = None,
    flags: Flag = Flag.NONE,
    extensions: Mapping[int, bytes] | None = None,
) -> Packet:
    """Encode the next frame of a stream.

    `max_bytes` bounds all the messages that the packet makes when split at `max_packet` or, on a one-way
    link, by `cut`. A frame that cannot fit raises FrameTooLargeError and leaves the encoder as it was.
    """
    most = cut.largest_packet(max_bytes) if cut else max_bytes and largest_packet(max_bytes, max_packet)
    room = None if most is None else max(0, most - overhead(sequence, extensions))
    try:
        coded = encoder.encode(rgb, key=key, max_bytes=room)
    except FrameTooLargeError:
        if max_bytes is None:
            raise
        raise FrameTooLargeError(
            f"The frame does not fit in {max_bytes:,} bytes even at the lowest quality. "
            f"Allow more bytes, or give a smaller --size{' or --max-packet' if cut else ''}."
        ) from None
    return Packet(
        frame_kind(coded.key), stream, sequence, wire_time(time), coded.body, flags, extensions or {}
    )

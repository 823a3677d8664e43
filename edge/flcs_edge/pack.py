"""The step from an image to a packet, which `encode`, `capture` and the benchmark share."""

from collections.abc import Mapping

from flcs_edge.encoder import Encoder
from flcs_shared.errors import FrameTooLargeError
from flcs_shared.fragments import largest_packet
from flcs_shared.images import Rgb
from flcs_shared.packet import Flag, Packet, frame_kind, overhead, wire_time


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
    flags: Flag = Flag.NONE,
    extensions: Mapping[int, bytes] | None = None,
) -> Packet:
    """Encode the next frame of a stream.

    `max_bytes` bounds all the messages that the packet makes when split at `max_packet`. A frame that
    cannot fit raises FrameTooLargeError and leaves the encoder as it was.
    """
    room = None
    if max_bytes is not None:
        room = max(0, largest_packet(max_bytes, max_packet) - overhead(sequence, extensions))
    try:
        coded = encoder.encode(rgb, key=key, max_bytes=room)
    except FrameTooLargeError:
        if max_bytes is None:
            raise
        raise FrameTooLargeError(
            f"The frame does not fit in {max_bytes:,} bytes even at the lowest quality. "
            "Allow more bytes, or give a smaller --size."
        ) from None
    return Packet(
        frame_kind(coded.key), stream, sequence, wire_time(time), coded.body, flags, extensions or {}
    )

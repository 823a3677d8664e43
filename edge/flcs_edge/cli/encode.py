"""flcs-edge encode"""

from pathlib import Path
from typing import Annotated

import typer

from flcs_edge.cli.options import (
    KeyIntervalOption,
    MaxBytesOption,
    MaxPacketOption,
    OneWayOption,
    ParityOption,
    QualityOption,
    SamplerOption,
    SizeOption,
)


def encode(
    folder: Annotated[Path, typer.Argument(help="Images, taken in natural name order.")],
    out: Annotated[Path, typer.Option(metavar="PACKETS", help="A new or empty folder.")],
    sampler: SamplerOption = None,
    size: SizeOption = None,
    quality: QualityOption = None,
    key_interval: KeyIntervalOption = None,
    max_bytes: MaxBytesOption = None,
    max_packet: MaxPacketOption = None,
    one_way: OneWayOption = False,
    parity: ParityOption = None,
) -> None:
    """Turn a folder of images into packets, a file each.

    They are the payloads that capture would send. An image that cannot be used is named and skipped, and the
    exit code is then 1.
    """
    from flcs_edge.capture.folder import encode_folder
    from flcs_shared.codec.encoder import DEFAULT_KEY_INTERVAL, DEFAULT_QUALITY, Encoder
    from flcs_shared.codec.load import load_sampler
    from flcs_shared.images.resize import parse_size
    from flcs_shared.wire.one_way import KEY_INTERVAL, Cut

    cut = Cut.of(max_packet, parity) if one_way or parity is not None else None
    if key_interval is None:
        key_interval = KEY_INTERVAL if cut else DEFAULT_KEY_INTERVAL
    encoder = Encoder(load_sampler(sampler), quality=quality or DEFAULT_QUALITY, key_interval=key_interval)
    totals = encode_folder(
        folder, out, encoder, size=parse_size(size), max_bytes=max_bytes, max_packet=max_packet, cut=cut
    )
    if totals.frames:
        print(
            f"{totals.frames} frames in {totals.packets} packets in {out}: "
            f"{totals.bytes:,} bytes, {totals.bytes / totals.frames:,.0f} a frame."
        )
    if totals.skipped:
        print(f"Skipped {totals.skipped} of {totals.frames + totals.skipped} images.")
        raise typer.Exit(1)

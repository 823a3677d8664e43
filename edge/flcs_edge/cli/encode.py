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
    from flcs_edge.config import make_config
    from flcs_shared.codec.encoder import Encoder
    from flcs_shared.codec.load import load_sampler
    from flcs_shared.images.resize import parse_size

    config = make_config(
        quality=quality, key_interval=key_interval, max_packet=max_packet, one_way=one_way, parity=parity
    )
    encoder = Encoder(load_sampler(sampler), **config.encoder_options)
    totals = encode_folder(
        folder,
        out,
        encoder,
        size=parse_size(size),
        max_bytes=max_bytes,
        max_packet=max_packet,
        cut=config.cut,
    )
    if totals.frames:
        print(
            f"{totals.frames} frames in {totals.packets} packets in {out}: "
            f"{totals.bytes:,} bytes, {totals.bytes / totals.frames:,.0f} a frame."
        )
    if totals.skipped:
        print(f"Skipped {totals.skipped} of {totals.frames + totals.skipped} images.")
        raise typer.Exit(1)

"""JPEG, WebP and AVIF through Pillow: a whole file a frame."""

import io
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from PIL import Image

from flcs_server.bench.codec import Encoded
from flcs_shared.images.resize import Rgb, Size


@dataclass(frozen=True)
class Still:
    name: str
    settings: range
    options: Mapping[str, Any]

    def encode(self, frames: Sequence[Rgb], setting: int) -> Encoded:
        packets, seconds = [], 0.0
        for frame in frames:
            image, file = Image.fromarray(frame), io.BytesIO()
            start = time.process_time()
            image.save(file, self.name, quality=setting, **self.options)
            seconds += time.process_time() - start
            packets.append(file.getvalue())
        return Encoded(packets, seconds)

    def decode(self, packets: Sequence[bytes], size: Size) -> Iterator[Rgb]:
        for packet in packets:
            yield np.asarray(Image.open(io.BytesIO(packet)).convert("RGB"))


JPEG = Still("jpeg", range(1, 101), {"optimize": True})
WEBP = Still("webp", range(101), {})
AVIF = Still("avif", range(100), {"speed": 6, "max_threads": 1, "advanced": {"tune": "psnr"}})
AVIF_444 = replace(AVIF, options={**AVIF.options, "subsampling": "4:4:4"})  # often better for the PSNR of RGB
STILL_CODECS = {codec.name: codec for codec in (JPEG, WEBP, AVIF)}

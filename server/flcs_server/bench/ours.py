"""flcs behind the benchmark's seam: the packets that a node would send, and the server's reconstruction."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from flcs_model.model import Model
from flcs_server.bench.codec import FLCS, Encoded
from flcs_shared.codec.encoder import Encoder, pack_frame
from flcs_shared.codec.unpack import Measurements, Unpacker
from flcs_shared.images.resize import Rgb, Size
from flcs_shared.wire.packet import Packet

_RUN = 8  # frames of one call of the second pass


@dataclass(frozen=True)
class Flcs:
    model: Model
    refine: int | None = None
    name: str = FLCS
    settings: range = range(1, 101)
    second: bool = False  # whether `decode` makes the second pass

    def encode(self, frames: Iterable[Rgb], setting: int) -> Encoded:
        encoder = Encoder(self.model.sampler, quality=setting)
        packets, seconds = [], 0.0
        for sequence, frame in enumerate(frames):
            start = time.process_time()
            packets.append(pack_frame(encoder, frame, stream=1, sequence=sequence, time=0).to_bytes())
            seconds += time.process_time() - start
        return Encoded(packets, seconds)

    def decode(self, packets: Sequence[bytes], size: Size) -> Iterator[Rgb]:
        return self.images(self.unpack(packets))

    def images(self, measurements: Iterable[Measurements]) -> Iterator[Rgb]:
        if not self.second:
            yield from map(self.reconstruct, measurements)
            return
        frames = list(measurements)
        for start in range(0, len(frames), _RUN):
            yield from self.model.second_pass(frames, range(len(frames))[start : start + _RUN], self.refine)

    def unpack(self, packets: Iterable[bytes]) -> Iterator[Measurements]:
        unpacker = Unpacker(self.model.sampler)
        for packet in map(Packet.from_bytes, packets):
            yield unpacker.unpack(packet.body, key=packet.key)

    def reconstruct(self, measurements: Measurements) -> Rgb:
        return self.model.reconstruct([measurements], self.refine)[0]

"""Frames a second on this machine's best device: the networks alone, and a running `listen`.

The first site's clip is coded at the default quality. `listen` gets a copy from each of --nodes nodes,
and is timed from its first reconstructed frame to its last.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import sites

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from flcs_model.load import load_model
from flcs_server.bench.codec import load_clip
from flcs_shared.codec.encoder import Encoder
from flcs_shared.codec.unpack import Unpacker
from flcs_shared.wire.packet import Packet, frame_kind
from support.brokers import wait_until
from support.services import Server
from support.wire import NOON, Depot


def listen_rate(packets: list[bytes], nodes: int, *options: object) -> float:
    with tempfile.TemporaryDirectory() as work:
        depot = Depot(Path(work, "data"))
        depot.ingest.handle({f"cam{n}": packets for n in range(nodes)})

        def done() -> float:
            return depot.store.db.execute("SELECT total(reconstructed) FROM nodes").fetchone()[0]

        with Server(Path(work, "data"), *options):
            first, start = wait_until(done, 120), time.perf_counter()
            wait_until(lambda: done() == nodes * len(packets), 600)
            return (done() - first) / (time.perf_counter() - start)


def main() -> None:
    parser = sites.parser(__doc__)
    parser.add_argument("--frames", type=int, default=48)
    parser.add_argument("--nodes", type=int, default=4)
    options = parser.parse_args()
    clip = load_clip(next(iter(sites.site_folders(options).values())) / "test", options.size, options.frames)
    model = load_model(options.model)
    coded = list(map(Encoder(model.sampler).encode, clip))
    unpacker, start = Unpacker(model.sampler), time.perf_counter()
    frames = [unpacker.unpack(frame.body, key=frame.key) for frame in coded]
    print(f"Unpacking, on one CPU core: {len(frames) / (time.perf_counter() - start):.1f} frames/s")
    for refine in None, 20:
        model.reconstruct(frames[:16], refine)
        start = time.perf_counter()
        images = model.reconstruct(frames, refine)
        rate = len(frames) / (time.perf_counter() - start)
        on_cpu = load_model(options.model, "cpu").reconstruct(frames[:2], refine)
        apart = np.abs(np.array(images[:2], int) - on_cpu).max()
        print(
            f"Networks on {model.device}, refine {refine}: {rate:.1f} frames/s, within {apart} of the CPU's"
        )
    packets = [
        Packet(frame_kind(c.key), 1, n, NOON + 900 * n, c.body).to_bytes() for n, c in enumerate(coded)
    ]
    chosen = ("--model", options.model) if options.model else ()
    for name, more in {"listen": (), "listen --keep-images 0": ("--keep-images", 0)}.items():
        print(f"{name}: {listen_rate(packets, options.nodes, *chosen, *more):.1f} frames/s")


if __name__ == "__main__":
    main()

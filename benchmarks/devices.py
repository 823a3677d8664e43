"""Frames a second of the networks alone, on this machine's best device. scaling.py times a running `listen`.

The first site's clip is coded at the default quality.
"""

import time

import numpy as np
import sites

from flcs_model.load import load_model
from flcs_server.bench.codec import load_clip
from flcs_shared.codec.encoder import Encoder
from flcs_shared.codec.unpack import Unpacker


def main() -> None:
    parser = sites.parser(__doc__)
    parser.add_argument("--frames", type=int, default=48)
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
    start = time.perf_counter()
    model.second_pass(frames, range(len(frames)))
    print(f"Second pass on {model.device}: {len(frames) / (time.perf_counter() - start):.1f} frames/s")


if __name__ == "__main__":
    main()

"""What flcs costs in CPU time and memory at each frame size. Prints JSON. Run it on a quiet Linux machine.

The frames are the first of the first clip at --size. Larger ones are tiled from those, mirrored, so
that every size has the same detail per pixel.

encoder  CPU time on one thread, key frame included, for flcs at default quality and for x264 medium at the qp
         just short of its PSNR. x264's conversion from RGB is not counted. The best of --repeats runs.
server   Frames a second by the clock, unpacking and reconstructing, with the model already loaded.
memory   Peak resident memory of real processes: `flcs-edge encode` and `capture` on JPEG files of that size,
         and `flcs-server decode`.
"""

import json
import subprocess
import sys
import time
from bisect import bisect_left
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import sites
from PIL import Image

from flcs_model.load import load_model
from flcs_model.metrics import psnr
from flcs_server.bench.codec import Codec, load_clip, size_of
from flcs_server.bench.ours import Flcs
from flcs_server.bench.run import PEERS
from flcs_server.bench.sweep import mean_psnr, one_thread
from flcs_server.demo.loopback import loopback
from flcs_shared.codec.encoder import DEFAULT_QUALITY
from flcs_shared.images.resize import Rgb, Size, parse_size
from flcs_shared.terminal import console

MIN_FRAMES = 4

# A child's peak starts from its parent's size, so a bare interpreter starts the command and reports.
_LAUNCHER = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def peak_megabytes(*command: object) -> float:
    kibibytes = subprocess.check_output([sys.executable, "-S", "-c", _LAUNCHER, *map(str, command)])
    return round(int(kibibytes) * 1024 / 1e6, 1)


def tiled(frame: Rgb, size: Size) -> Rgb:
    frame = frame[: size[1], : size[0]]
    return np.pad(frame, ((0, size[1] - frame.shape[0]), (0, size[0] - frame.shape[1]), (0, 0)), "symmetric")


def encoder_time(codec: Codec, frames: Sequence[Rgb], setting: int, repeats: int) -> dict[str, float]:
    with one_thread():
        seconds = min(codec.encode(frames, setting).cpu_seconds for _ in range(repeats)) / len(frames)
    pixels = frames[0].shape[0] * frames[0].shape[1]
    return {"ms_a_frame": round(1e3 * seconds, 2), "ns_a_pixel": round(1e9 * seconds / pixels, 1)}


def matching_qp(ours: Flcs, frames: Sequence[Rgb]) -> int:
    decoded = ours.decode(ours.encode(frames, DEFAULT_QUALITY).packets, size_of(frames[0]))
    target, x264 = fmean(psnr(*pair) for pair in zip(frames, decoded, strict=True)), PEERS["x264"]
    above = bisect_left(x264.settings[:-1], target, lo=1, key=lambda qp: mean_psnr(x264, frames, qp))
    return x264.settings[above - 1]


def server_speed(ours: Flcs, frames: Sequence[Rgb]) -> float:
    packets = ours.encode(frames, DEFAULT_QUALITY).packets
    start = time.perf_counter()
    count = sum(1 for _ in ours.decode(packets, size_of(frames[0])))
    return round(count / (time.perf_counter() - start), 3)


def memory(frames: Sequence[Rgb], model: Path | None) -> dict[str, float]:
    size = "{}x{}".format(*size_of(frames[0]))
    with loopback(model) as system:
        source, packets = system.work / "camera", system.work / "packets"
        source.mkdir()
        for index, frame in enumerate(frames):
            Image.fromarray(frame).save(source / f"{index}.jpg", quality=95)
        encode = ["flcs_edge", "encode", source, "--out", packets, "--size", size]
        encode += ["--sampler", system.sampler] if system.sampler else []
        decode = ["flcs_server", "decode", packets, "--out", system.work / "frames"]
        decode += ["--model", model] if model else []
        return {
            "node_encode_mb": peak_megabytes(sys.executable, "-m", *encode),
            "server_decode_mb": peak_megabytes(sys.executable, "-m", *decode),
            "node_capture_mb": peak_megabytes(*system.node_command(source, "--size", size)),
        }


def main() -> None:
    parser = sites.parser(__doc__)
    sizes = [(640, 480), (1296, 972), (4056, 3040)]
    parser.add_argument("--sizes", nargs="+", type=parse_size, default=sizes, metavar="WxH")
    parser.add_argument(
        "--frames", type=int, default=24, help=f"at --size; larger sizes get down to {MIN_FRAMES}"
    )
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--parts", nargs="+", choices=("encoder", "server", "memory"), help="default: all")
    options = parser.parse_args()
    parts = options.parts or ("encoder", "server", "memory")
    site, folder = next(iter(sites.clip_folders(options).items()))
    ours = Flcs(load_model(options.model))
    clip = load_clip(folder, options.size, options.frames)
    qp = matching_qp(ours, clip)
    report: dict[str, Any] = {}
    for size in options.sizes:
        console.say(name := "{}x{}".format(*size))
        share = options.size[0] * options.size[1] / (size[0] * size[1])
        frames = [tiled(frame, size) for frame in clip[: max(MIN_FRAMES, round(len(clip) * share))]]
        found = report[name] = {"frames": len(frames)}
        if "encoder" in parts:
            found["flcs"] = encoder_time(ours, frames, DEFAULT_QUALITY, options.repeats)
            found["x264"] = encoder_time(PEERS["x264"], frames, qp, options.repeats)
            found["flcs_over_x264"] = round(found["flcs"]["ms_a_frame"] / found["x264"]["ms_a_frame"], 2)
            # Sizes are compared on equal numbers of frames, as a key frame's cost differs.
            first = encoder_time(ours, frames[:MIN_FRAMES], DEFAULT_QUALITY, options.repeats)
            found[f"flcs_ns_a_pixel_first_{MIN_FRAMES}"] = first["ns_a_pixel"]
        if "server" in parts:
            found["server_frames_a_second"] = server_speed(ours, frames)
        if "memory" in parts:
            found.update(memory(frames, options.model))
    print(json.dumps({"model": ours.model.id, "site": site, "x264_qp": qp, "sizes": report}, indent=1))


if __name__ == "__main__":
    console.run(main)

"""How often the starter is said to be behind on real time-lapses whose scene has not changed.

python benchmarks/drift.py DATA [--size 320x240]
"""

import argparse
from pathlib import Path

from flcs_model.load import load_model
from flcs_model.metrics import psnr
from flcs_server.audits.drift import GAIN_FALL, PSNR_FALL, fall
from flcs_shared.codec.encoder import Encoder
from flcs_shared.codec.unpack import Unpacker
from flcs_shared.images.files import list_images, read_frames
from flcs_shared.images.resize import parse_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--size", default="320x240")
    options, model = parser.parse_args(), load_model(None)
    for clip in sorted(options.data.glob("timelapse/*/test")):
        encoder, unpacker, scores = Encoder(model.sampler), Unpacker(model.sampler), []
        for rgb in read_frames(list_images(clip), parse_size(options.size), clip.parent.name):
            coded = encoder.encode(rgb)
            measurements = unpacker.unpack(coded.body, key=coded.key)
            rebuilt = psnr(rgb, model.reconstruct([measurements])[0])
            scores.append((rebuilt, rebuilt - psnr(rgb, model.linear_image(measurements))))
        for every, run in ((1, 1), (2, 1), (3, 1), (8, 4), (12, 4), (16, 4)):
            audited = [score for number, score in enumerate(scores) if number % every < run]
            warned = [
                sum(bool(fall(values[:end], limit)) for end in range(len(values) + 1))
                for values, limit in zip(zip(*audited, strict=True), (PSNR_FALL, GAIN_FALL), strict=True)
            ]
            print(
                f"{clip.parent.name}, {run} in {every}: of {len(audited)} audits, {warned[0]} leave a "
                f"warning for PSNR and {warned[1]} for the model's gain",
                flush=True,
            )


if __name__ == "__main__":
    main()

"""Send a time-lapse through the codec, and print each frame's bytes and PSNR.

python examples/encode_and_decode.py IMAGE...
"""

import sys

import numpy as np
from PIL import Image

import flcs

encoder, decoder = flcs.Encoder(quality=50), flcs.Decoder()
for path in sys.argv[1:] or sys.exit(__doc__):
    rgb = np.asarray(Image.open(path).convert("RGB"))
    packet = encoder.encode(rgb)  # each frame after the first is predicted, and so costs less
    error = np.mean((decoder.decode(packet) - rgb.astype(float)) ** 2)
    print(f"{path}: {len(packet)} bytes, {10 * np.log10(255**2 / error):.1f} dB")

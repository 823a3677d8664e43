"""Take an image's measurements y = Phi x, and save the linear image that they give. It needs no torch.

python examples/measure_an_image.py IMAGE OUT.png
"""

import sys

import numpy as np
from PIL import Image

import flcs

source, out = sys.argv[1:] if len(sys.argv) == 3 else sys.exit(__doc__)
rgb = np.asarray(Image.open(source).convert("RGB"))

sampler = flcs.load_sampler()
y = sampler.measure(rgb)  # [row, down, across]
x = sampler.adjoint(y)  # [height, width, 3], 0..255

Image.fromarray(x.round().clip(0, 255).astype(np.uint8)).save(out)
print(f"{y.size} measurements of {rgb.size} values, with a mean error of {np.abs(x - rgb).mean():.2f} levels")

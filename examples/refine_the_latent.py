"""Go from an image's measurements to the latent z, refine z, and save the rebuilt image.

python examples/refine_the_latent.py IMAGE OUT.png
"""

import sys

import numpy as np
from PIL import Image

import flcs

source, out = sys.argv[1:] if len(sys.argv) == 3 else sys.exit(__doc__)
rgb = np.asarray(Image.open(source).convert("RGB"))

model = flcs.load_model()
problem = model.problem(model.sampler.measure(rgb))
start = problem.solve()  # [1, 32, height / 2, width / 2]
z = problem.refine(start, steps=10)

Image.fromarray(problem.rebuild(z)).save(out)
print(f"The misfit fell from {problem.misfit(start):.0f} to {problem.misfit(z):.0f}")

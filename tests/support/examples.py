"""Small labelled sets: points near subspaces, and pictures of leaves."""

import numpy as np
from PIL import Image

from flcs_model.classify.samples import unit

LEAVES = {"healthy": (50, 150, 40), "rusty": (170, 100, 30), "yellow": (190, 190, 60)}


def subspaces(classes=4, each=20, dims=24, noise=0.1, seed=0):
    """Unit rows, of which each class lies near a cone in three dimensions of its own, and their classes."""
    rng = np.random.default_rng(seed)
    targets = rng.permutation(np.repeat(np.arange(classes), each))
    bases = rng.normal(size=(classes, 3, dims))
    mixes = rng.normal(size=(len(targets), 3)) * (0.2, 0.5, 0.5) + (1, 0, 0)
    rows = np.einsum("sk,skd->sd", mixes, bases[targets])
    return unit(rows + noise * rng.normal(size=rows.shape)), targets


def leaf(colour, rng, size=(64, 64)):
    width, height = size
    down, across = np.mgrid[:height, :width]
    x, y = rng.uniform(0.47, 0.53, 2)
    inside = np.hypot(across / width - x, down / height - y) < rng.uniform(0.3, 0.35)
    image = np.where(inside[..., None], colour, (90, 70, 60)) + rng.normal(0, 5, (height, width, 3))
    return image.clip(0, 255).astype(np.uint8)


def leaves(each=6, seed=0, sizes=((64, 64),)):
    rng = np.random.default_rng(seed)
    labels = [name for name in LEAVES for _ in range(each)]
    return [leaf(LEAVES[name], rng, sizes[at % len(sizes)]) for at, name in enumerate(labels)], labels


def write_leaves(folder, **options):
    """A folder for each class. Returns {relative name: label}."""
    written = {}
    for at, (image, label) in enumerate(zip(*leaves(**options), strict=True)):
        (folder / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / label / f"{at}.png")
        written[f"{label}/{at}.png"] = label
    return written

"""Copies of one picture. A test on a picture that was trained on says nothing, so they are kept apart."""

import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from flcs_model.classify.arrays import Indices
from flcs_shared.console import progress
from flcs_shared.images import Rgb

Prints = NDArray[np.int64]


def fingerprints(images: Sequence[Rgb]) -> Prints:
    """A number for each image, which is the same for the same pixels."""
    digests = (hashlib.sha256(image.tobytes()).digest()[:8] for image in progress(images, "Finding copies"))
    return np.frombuffer(b"".join(digests), "<i8")


def originals(prints: Prints, targets: Indices) -> Indices:
    """The first copy of each picture in each class, in order."""
    return np.sort(np.unique(np.column_stack([prints, targets]), axis=0, return_index=True)[1])

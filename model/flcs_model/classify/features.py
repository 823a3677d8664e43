"""Images to rows of numbers: pixels, measurements, or what a pretrained backbone sees."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np
from PIL import Image

from flcs_model.classify import measurements
from flcs_model.classify.arrays import Matrix
from flcs_model.classify.backbone import Backbone, BackboneError, FeatureCache, open_backbone
from flcs_shared.codec.layout import BLOCK, ROWS, Ints
from flcs_shared.codec.sampler import FieldSampler
from flcs_shared.codec.unpack import Measurements
from flcs_shared.errors import InputError
from flcs_shared.images.resize import Rgb, resize
from flcs_shared.terminal.console import progress

_THUMBNAIL_PIXELS = 32 * 32
_MOST_MEASUREMENTS = 8192


@dataclass
class Features(ABC):
    """`width` and `height` are the size at which images are seen."""

    width: int
    height: int

    kind: ClassVar[str]
    most_side: ClassVar[int] = 8192
    dimensions: ClassVar[int] = 200
    """How many principal components are kept."""

    def __post_init__(self) -> None:
        if not (0 < self.width <= self.most_side and 0 < self.height <= self.most_side):
            raise InputError(f"Cannot classify images of {self.width}x{self.height}. Scale them first.")

    @property
    def standardise(self) -> bool:
        return False

    @abstractmethod
    def __call__(self, images: Sequence[Rgb]) -> Matrix:
        """[image, feature]"""


@dataclass
class PixelFeatures(Features):
    grey: bool
    kind = "pixels"

    @classmethod
    def suited_to(cls, images: Sequence[Rgb]) -> "PixelFeatures":
        width, height = usual_size(images)
        shrink = min((_THUMBNAIL_PIXELS / (width * height)) ** 0.5, 1)
        grey = all((image == image[..., :1]).all() for image in images)
        return cls(max(round(width * shrink), 1), max(round(height * shrink), 1), grey)

    def __str__(self) -> str:
        return f"pixels at {self.width}x{self.height}"

    def __call__(self, images: Sequence[Rgb]) -> Matrix:
        return np.array([self._row(image) for image in progress(images, "Scaling")])

    def _row(self, image: Rgb) -> Matrix:
        small = Image.fromarray(image).resize((self.width, self.height), Image.Resampling.BILINEAR)
        return np.asarray(small.convert("L") if self.grey else small, np.float32).ravel()


@dataclass
class MeasurementFeatures(Features):
    """The first `count` rows of Phi: each block's in its place or, if `pooled`, their statistics."""

    count: int
    pooled: bool
    sampler: FieldSampler = field(repr=False)
    kind = "measurements"

    @classmethod
    def suited_to(
        cls, images: Sequence[Rgb], sampler: FieldSampler, rate: float
    ) -> tuple["MeasurementFeatures", "MeasurementFeatures"]:
        """Pooled, and in place."""
        width, height = usual_size(images)
        count = min(max(int(rate * 3 * BLOCK**2), 4), ROWS)
        blocks = -(-width // BLOCK) * -(-height // BLOCK)
        fewer = min(count, max(_MOST_MEASUREMENTS // blocks, 1))
        return cls(width, height, count, True, sampler), cls(width, height, fewer, False, sampler)

    def __str__(self) -> str:
        return f"{self.count} measurements a block, {'pooled' if self.pooled else 'in place'}"

    @property
    def standardise(self) -> bool:
        return self.pooled

    def of_frame(self, frame: Measurements) -> Matrix:
        """The row of a frame that has been unpacked and not reconstructed."""
        if not self.pooled and (frame.width, frame.height) != (self.width, self.height):
            raise InputError(
                f"The classifier needs frames of {self.width}x{self.height}, and these are "
                f"{frame.width}x{frame.height}. Decode them, and classify the images."
            )
        return self._of_measurements(measurements.assemble(frame))

    def __call__(self, images: Sequence[Rgb]) -> Matrix:
        return np.array([self._row(image) for image in progress(images, "Measuring")])

    def _row(self, image: Rgb) -> Matrix:
        sized = image if self.pooled else resize(image, (self.width, self.height))
        return self._of_measurements(measurements.measure(self.sampler, sized))

    def _of_measurements(self, y: Matrix) -> Matrix:
        if self.pooled:
            return measurements.texture(self.sampler, y, self._rows)
        return (y[self._rows] - self._black[self._rows]).ravel()

    @property
    def _rows(self) -> Ints:
        return self.sampler.order[: self.count]

    @cached_property
    def _black(self) -> Matrix:
        """Measurements are about mid-grey. About black they are in proportion to the light."""
        return measurements.measure(self.sampler, np.zeros((BLOCK, BLOCK, 3), np.uint8))


@dataclass
class BackboneFeatures(Features):
    """`weights` is a hash of the backbone's files."""

    name: str
    weights: str
    kind = "backbone"
    most_side = 256
    dimensions = 400

    def __post_init__(self) -> None:
        super().__post_init__()
        self.cache: FeatureCache | None = FeatureCache()

    @classmethod
    def suited_to(cls, images: Sequence[Rgb], name: str) -> "BackboneFeatures":
        backbone, (width, height) = open_backbone(name), usual_size(images)
        side = backbone.side_for(width * height)
        features = cls(side, side, backbone.name, backbone.id)
        features._backbone = backbone
        return features

    def __str__(self) -> str:
        return f"{self.name} at {self.width}x{self.height}"

    @property
    def standardise(self) -> bool:
        return True

    def __call__(self, images: Sequence[Rgb]) -> Matrix:
        return self._backbone.features(images, self.width, self.cache)

    @cached_property
    def _backbone(self) -> Backbone:
        backbone = open_backbone(self.name)
        if backbone.id != self.weights:
            raise BackboneError(f"{self.name} has changed since the classifier was fitted. Fit it again.")
        return backbone


KINDS: dict[str, type[Features]] = {
    kind.kind: kind for kind in (BackboneFeatures, PixelFeatures, MeasurementFeatures)
}


def usual_size(images: Sequence[Rgb]) -> tuple[int, int]:
    """The width and height of the image of median area, among up to fifty that are spread over `images`."""
    some = images[:: -(-len(images) // 50)]
    height, width = sorted((image.shape[:2] for image in some), key=np.prod)[len(some) // 2]
    return width, height

"""What the second pass is shown of the frames around its own: each one moved and relit to match it.

Each frame's bits go to different measurements, so a neighbour holds detail that this frame lacks. The planes
are at half resolution, and are made on the CPU by OpenCV, whose flow does not depend on its thread count.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from flcs_model import NEIGHBOURS
from flcs_model.field.evidence import PICTURE
from flcs_shared.codec.layout import Floats
from flcs_shared.images.resize import Rgb

PLANES = PICTURE + 1  # of each neighbour: its picture less this frame's, and its step against this frame's
NEIGHBOUR_CHANNELS = PLANES * len(NEIGHBOURS)
_BLACK = 245  # added to luma, so that ratios in the dark stay calm
_LEAST_SIDE = 32  # OpenCV's flow refuses images much smaller


@dataclass(frozen=True)
class View:
    """One slice's linear picture, in the forms that it takes as a frame and as a neighbour."""

    picture: Floats  # [PICTURE, height, width]
    scale: Floats  # its likely error
    luma: Floats  # at full resolution
    light: Floats  # luma, blurred
    edges: Rgb  # local contrast, in which flow is not misled by a change of light

    @classmethod
    def of(cls, picture: Tensor, scale: Tensor) -> "View":
        """From one image's [1, PICTURE, height, width] and [1, 1, height, width]."""
        picture = picture.cpu()
        planes, luma = picture[0].numpy(), functional.pixel_shuffle(picture[:, :4], 2)[0, 0].numpy()
        grey = planes[:4].mean(0)
        detail = grey - _blur(grey, 7)
        edges = (128 + 50 * detail / np.sqrt(_blur(detail * detail, 7) + 30)).clip(0, 255).astype(np.uint8)
        edges = np.pad(edges, [(0, max(_LEAST_SIDE - side, 0)) for side in edges.shape], "edge")
        return cls(planes, scale[0, 0].cpu().numpy(), luma, _blur(grey, 9), edges)


def neighbour_planes(own: View, others: Sequence[View | None]) -> Tensor:
    """[1, NEIGHBOUR_CHANNELS, height, width] from the frames at NEIGHBOURS. An absent one is all zeros."""
    absent = np.zeros((PLANES, *own.scale.shape), np.float32)
    planes = np.concatenate([_compare(own, view) if view else absent for view in others])
    return torch.from_numpy(planes[None])


def _compare(own: View, other: View) -> Floats:
    height, width = own.scale.shape
    finder = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    finder.setFinestScale(0)
    finder.setVariationalRefinementIterations(2)
    flow = np.asarray(finder.calc(own.edges, other.edges, None))[:height, :width]  # type: ignore[call-overload]
    luma = _warp(other.luma, np.asarray(cv2.resize(2 * flow, None, fx=2, fy=2)))
    luma = luma.reshape(height, 2, width, 2).transpose(1, 3, 0, 2).reshape(4, height, width)
    *chroma, scale = (_warp(plane, flow) for plane in (*other.picture[4:], other.scale))
    gain = ((own.light + _BLACK) / (_blur(luma.mean(0), 9) + _BLACK).clip(5)).clip(0.3, 3)
    tints = [theirs * gain - ours for theirs, ours in zip(chroma, own.picture[4:], strict=True)]
    lumas = (luma + _BLACK) * gain - _BLACK - own.picture[:4]
    change = np.stack([*lumas, *(tint - _blur(tint, 9) for tint in tints)]) / own.scale
    step = 1 + np.log2(scale.clip(0.1) * gain / own.scale) / 2
    return np.concatenate([change / np.sqrt(1 + change**2 / 16), step[None]])


def _blur(plane: Floats, side: int) -> Floats:
    return np.asarray(cv2.blur(plane, (side, side)))


def _warp(plane: Floats, flow: Floats) -> Floats:
    places = flow.copy()
    places[..., 0] += np.arange(flow.shape[1], dtype=np.float32)
    places[..., 1] += np.arange(flow.shape[0], dtype=np.float32)[:, None]
    return np.asarray(cv2.remap(plane, places, np.empty(0), cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT))

"""Fidelity of a reconstruction to its original. Images are on the 0..255 scale, (H, W, 3) or (H, W)."""

from typing import Any, TypeAlias

import cv2
import numpy as np
from numpy.typing import NDArray

from flcs_shared.audit import decibels

Image: TypeAlias = NDArray[Any]

PEAK = 255.0
LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # BT.601
SSIM_WINDOW = 11


def psnr(original: Image, decoded: Image, mask: NDArray[np.bool_] | None = None) -> float:
    """PSNR in dB over all channels, and over only the pixels of an (H, W) `mask` if one is given."""
    _check_shapes(original, decoded)
    if original.dtype != decoded.dtype:
        original, decoded = original.astype(np.float32), decoded.astype(np.float32)
    pixels = original.shape[0] * original.shape[1]
    counted = pixels if mask is None else int(np.count_nonzero(mask))
    if not counted:
        raise ValueError("the mask holds no pixels")
    error = cv2.norm(original, decoded, cv2.NORM_L2SQR, None if mask is None else mask.view(np.uint8))
    return decibels(error / (counted * original.size / pixels))


def luma(rgb: Image) -> NDArray[np.float32]:
    """Full-range BT.601 luma, unrounded."""
    return np.asarray(cv2.transform(rgb.astype(np.float32), LUMA[None]), np.float32)


def luma_psnr(original: Image, decoded: Image) -> float:
    """PSNR in dB of the luma of two RGB images."""
    return psnr(luma(original), luma(decoded))


def ssim(original: Image, decoded: Image) -> float:
    """SSIM of Wang et al. 2004 (11x11 Gaussian window, sigma 1.5), as the mean over the channels."""
    _check_shapes(original, decoded)
    if min(original.shape[:2]) < SSIM_WINDOW:
        raise ValueError(f"SSIM needs at least {SSIM_WINDOW} pixels a side")
    x, y = np.atleast_3d(original), np.atleast_3d(decoded)
    return float(np.mean([_plane_ssim(x[..., c], y[..., c]) for c in range(x.shape[2])]))


def _plane_ssim(first: Image, second: Image) -> float:
    def mean(plane: Image) -> Image:
        return cv2.GaussianBlur(plane, (SSIM_WINDOW, SSIM_WINDOW), 1.5)

    x, y = first.astype(np.float32), second.astype(np.float32)
    mean_x, mean_y = mean(x), mean(y)
    product, squares = mean_x * mean_y, mean_x * mean_x + mean_y * mean_y
    covariance, variances = mean(x * y) - product, mean(x * x + y * y) - squares
    c1, c2 = (0.01 * PEAK) ** 2, (0.03 * PEAK) ** 2
    index = (2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))
    edge = SSIM_WINDOW // 2  # windows that reach outside the image do not count
    return float(index[edge:-edge, edge:-edge].mean())


def _check_shapes(original: Image, decoded: Image) -> None:
    if original.shape != decoded.shape:
        raise ValueError(f"shapes differ: {original.shape} and {decoded.shape}")

import numpy as np
import pytest
from skimage.color import rgb2yuv
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from flcs_model import metrics
from flcs_server.demo.tray import Tray

ORIGINAL = Tray((97, 70)).frame(0)


@pytest.mark.parametrize("sigma", [1, 8, 60])
def test_metrics_match_scikit_image(sigma):
    rng = np.random.default_rng(sigma)
    noisy = np.clip(ORIGINAL + rng.normal(0, sigma, ORIGINAL.shape), 0, 255).astype(np.uint8)
    mask = rng.random(ORIGINAL.shape[:2]) < 0.3
    lumas = rgb2yuv(ORIGINAL)[..., 0], rgb2yuv(noisy)[..., 0]
    wang = structural_similarity(
        ORIGINAL, noisy, channel_axis=2, gaussian_weights=True, use_sample_covariance=False
    )
    masked = peak_signal_noise_ratio(ORIGINAL[mask], noisy[mask])
    assert metrics.psnr(ORIGINAL, noisy) == pytest.approx(peak_signal_noise_ratio(ORIGINAL, noisy))
    assert metrics.psnr(ORIGINAL, noisy.astype(np.float32)) == pytest.approx(metrics.psnr(ORIGINAL, noisy))
    assert metrics.psnr(ORIGINAL, noisy, mask) == pytest.approx(masked)
    assert metrics.luma_psnr(ORIGINAL, noisy) == pytest.approx(peak_signal_noise_ratio(*lumas), abs=1e-3)
    assert metrics.ssim(ORIGINAL, noisy) == pytest.approx(wang, abs=1e-4)


def test_identical_images_stay_finite():
    assert metrics.psnr(ORIGINAL, ORIGINAL) == 100
    assert metrics.ssim(ORIGINAL, ORIGINAL) == pytest.approx(1)


def test_shapes_must_match():
    with pytest.raises(ValueError, match="shapes differ"):
        metrics.psnr(ORIGINAL, ORIGINAL[1:])

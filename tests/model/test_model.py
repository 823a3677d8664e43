import numpy as np
import pytest
import torch

from flcs_model.evaluate import evaluate
from flcs_model.field.evidence import Evidence
from flcs_model.field.refine import excess
from flcs_model.load import STARTER, load_model, model_from_bytes
from flcs_model.metrics import psnr
from flcs_model.model import from_pixels, to_pixels
from flcs_server.demo import tray
from flcs_shared.codec.encoder import Encoder
from flcs_shared.codec.layout import ROWS
from flcs_shared.codec.load import STARTER as STARTER_SAMPLER
from flcs_shared.codec.load import load_sampler
from flcs_shared.codec.unpack import Unpacker
from flcs_shared.errors import InputError, ModelError
from flcs_shared.storage import npz


@pytest.fixture(scope="module")
def model():
    return load_model(device="cpu")


def send(model, frames, **options):
    encoder, unpacker = Encoder(model.sampler, **options), Unpacker(model.sampler)
    return [unpacker.unpack(coded.body, key=coded.key) for coded in map(encoder.encode, frames)]


def test_the_starter_is_small_and_matches_the_nodes_file(model):
    assert STARTER.stat().st_size <= 12_000_000
    assert model.sampler.id == load_sampler().id
    assert model_from_bytes(model.to_bytes()).id == model.id


def test_adjoint_is_the_transpose_and_the_rows_are_orthonormal(model):
    torch.manual_seed(0)
    x, y = torch.randn(2, 3, 48, 64), torch.randn(2, ROWS, 3, 4)
    assert abs((model.phi(x) * y).sum() - (x * model.phi.adjoint(y)).sum()) < 0.01
    assert (model.phi(model.phi.adjoint(y)) - y).abs().max() < 0.02


def test_the_decoder_beats_the_linear_image(model):
    frames = list(tray.frames(3, (160, 128)))
    last = send(model, frames)[-1]
    linear = to_pixels(model.phi.adjoint(Evidence.of(last.slices, (8, 10)).y))[0]
    assert psnr(frames[-1], model.reconstruct([last])[0]) > psnr(frames[-1], linear) + 0.3


def test_a_batch_of_mixed_sizes_gives_what_each_frame_gives_alone(model):
    clips = [list(tray.frames(2, size)) for size in ((70, 65), (130, 96))]
    sent = send(model, clips[0]) + send(model, clips[1], slice_side=4)
    for frame, measurements, image in zip(clips[0] + clips[1], sent, model.reconstruct(sent), strict=True):
        assert psnr(frame, image) > 26
        assert np.abs(image.astype(int) - model.reconstruct([measurements])[0]).max() <= 1


def test_refinement_moves_towards_the_measurements_and_the_truth(model):
    frame = next(tray.frames(1, (96, 64)))[None]
    evidence = Evidence.exact(
        model.phi(from_pixels(frame)), model.rows_at(0.1, (frame.shape[1] // 16, frame.shape[2] // 16))
    )
    plain, refined = (model.solve(evidence, steps) for steps in (0, 10))
    assert excess(model.phi, evidence, refined) < 0.5 * excess(model.phi, evidence, plain)
    assert psnr(frame[0], to_pixels(refined)[0]) > psnr(frame[0], to_pixels(plain)[0])


@pytest.mark.parametrize("quality", [20, 50, 95])
def test_default_refinement_does_no_harm(model, quality):
    frames = list(tray.frames(2, (128, 96)))
    sent = send(model, frames, quality=quality)
    for frame, default, plain in zip(
        frames, model.reconstruct(sent), model.reconstruct(sent, 0), strict=True
    ):
        assert psnr(frame, default) >= psnr(frame, plain) - 0.01


def test_evaluate_takes_no_more_than_its_rate(model):
    frames = list(tray.frames(1, (70, 64)))
    low, high = (evaluate(model, frames, rate) for rate in (0.02, 0.1))
    assert 0.018 < low.rate <= 0.02
    assert high.psnr > low.psnr + 1
    for rate in (0, 1e-5, 2):
        with pytest.raises(InputError, match="`rate`"):
            evaluate(model, frames, rate)


def test_wrong_files_are_named_for_what_they_are(model):
    with pytest.raises(ModelError, match="not a model"):
        load_model(STARTER_SAMPLER)
    with pytest.raises(ModelError, match="flcs-export"):
        load_sampler(STARTER)
    arrays = npz.unpack(model.to_bytes(), limit=10**8, what="model")
    for name, message in (("model.version", "newer"), ("decoder.shape", "shape"), ("second.shape", "shape")):
        with pytest.raises(ModelError, match=message):
            model_from_bytes(npz.pack({**arrays, name: arrays[name] + 1}))


@pytest.mark.parametrize("rate", [0.01, 0.05])
def test_evaluate_is_blind_to_all_but_the_measurements_that_it_counts(model, monkeypatch, rate):
    frames = list(tray.frames(1, (64, 64)))
    ((plain, taken),) = model.sense(frames, rate, None)
    known = model.rows_at(rate, (4, 4))
    assert taken == known.sum() == int(rate * 12288)
    unseen = 20 * torch.randn(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    for _ in range(3):  # Phi's rows are rounded, so one projection leaves a little
        unseen -= model.phi.adjoint(model.phi(unseen) * known)
    assert unseen.std() > 19
    monkeypatch.setattr("flcs_model.field.model.from_pixels", lambda pixels: from_pixels(pixels) + unseen)
    assert psnr(plain, model.sense(frames, rate, None)[0][0]) > 70


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_in_half_precision_agrees_with_the_cpu(model):
    sent = send(model, tray.frames(4, (160, 128)))
    for refine in (0, 4):
        pairs = zip(
            model.reconstruct(sent, refine), load_model(device="cuda").reconstruct(sent, refine), strict=True
        )
        assert min(psnr(*pair) for pair in pairs) > 50

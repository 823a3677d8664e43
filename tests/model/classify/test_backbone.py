import re

import numpy as np
import pytest
import torch
import transformers

from flcs_model.classify import resnet
from flcs_model.classify.backbone import DEFAULT_BACKBONE, Backbone, BackboneError
from flcs_model.classify.classifier import Classifier
from flcs_model.classify.fit import Options, fit
from support.examples import leaves


def save_tiny(folder, seed=0):
    torch.manual_seed(seed)
    config = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=28
    )
    transformers.Dinov2Model(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(
        '{"image_mean": [0.5, 0.5, 0.5], "image_std": [1, 1, 1]}'
    )
    return str(folder)


def test_a_backbone_in_a_folder_classifies_until_it_changes(tmp_path):
    options = Options(backbone=save_tiny(tmp_path / "tiny"), method="linear-svm")
    data = fit(*leaves(), options).classifier.to_bytes()
    images, labels = leaves(2, seed=1, sizes=[(20, 50), (64, 48)])
    assert Classifier.from_bytes(data).predict(images).labels == labels
    moved = Classifier.from_bytes(data)
    moved.features.weights = "another"
    with pytest.raises(BackboneError, match="has changed since"):
        moved.predict(images)


def test_the_cache_saves_work_and_survives_damage(tmp_path, monkeypatch):
    backbone, (images, _) = Backbone(save_tiny(tmp_path / "tiny")), leaves()
    expected = backbone.features(images, 28)
    backbone.features(images, 28, backbone.FeatureCache(tmp_path / "kept"))
    damaged = next((tmp_path / "kept").iterdir())
    damaged.write_bytes(damaged.read_bytes()[:-2])
    ran, run = [], backbone._run
    monkeypatch.setattr(backbone, "_run", lambda batch, side: ran.extend(batch) or run(batch, side))
    monkeypatch.setattr(backbone, "MAX_FILES", 5)
    np.testing.assert_allclose(
        backbone.features(images, 28, backbone.FeatureCache(tmp_path / "kept")), expected, atol=2e-3
    )
    assert len(ran) == 1
    assert len(list((tmp_path / "kept").iterdir())) <= 6


def test_a_folder_without_an_image_model_is_named(tmp_path):
    with pytest.raises(BackboneError, match=r"config\.json"):
        Backbone(str(tmp_path))
    save_tiny(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(BackboneError, match="Cannot run"):
        Backbone(str(tmp_path)).features(leaves(1)[0], 28)


@pytest.mark.parametrize("block", ["basic", "bottleneck"])
def test_the_resnet_computes_what_that_of_transformers_does(block):
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 16, 32], depths=[2, 1, 2, 1], layer_type=block
    )
    model, x = transformers.ResNetModel(config), torch.randn(2, 3, 64, 64)
    model(x)  # moves the running means off their defaults
    weights = {}
    for name, value in model.eval().state_dict().items():
        name = name.replace("embedder.embedder", "layer.0").replace("shortcut.convolution", "downsample.0")
        name = name.replace("shortcut.normalization", "downsample.1")
        name = re.sub(r"encoder.stages.(\d).layers", lambda m: f"layer{int(m[1]) + 1}", name)
        name = re.sub(
            r"layer\.(\d)\.(c|n)\w+", lambda m: f"{'conv' if m[2] == 'c' else 'bn'}{int(m[1]) + 1}", name
        )
        weights[name] = value
    torch.testing.assert_close(
        resnet.stages(weights, x), list(model(x, output_hidden_states=True).hidden_states[1:])
    )


@pytest.mark.parametrize("name", [DEFAULT_BACKBONE, "timm/resnet18.a1_in1k"])
def test_backbones_from_the_hub(name):
    try:
        Backbone(name)
    except BackboneError as error:
        pytest.skip(str(error))
    classifier = fit(*leaves(2), Options(backbone=name, method="linear-svm")).classifier
    images, labels = leaves(1, seed=1)
    assert classifier.predict(images).labels == labels

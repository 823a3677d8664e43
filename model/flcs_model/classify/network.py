"""Runs a backbone's network, and pools its last layers into a row of features for each image."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from flcs_model.classify.samples import Matrix
from flcs_model.model import choose_device
from flcs_shared.images.resize import Rgb

_RESNETS = tuple(f"resnet{depth}" for depth in (18, 34, 50, 101, 152))


@dataclass(frozen=True)
class Network:
    """`layers` gives each layer's output, for colours that are scaled by `mean` and `deviation`."""

    layers: Callable[[Tensor], Sequence[Tensor]]
    mean: Sequence[float]
    deviation: Sequence[float]
    device: str

    @torch.inference_mode()
    def __call__(self, squares: Rgb, grid: int) -> Matrix:
        """`squares` is [image, down, across, colour], and `grid` a transformer's patches along a side."""
        pixels = torch.tensor(squares, device=self.device).float()
        scaled = (pixels / 255 - pixels.new_tensor(self.mean)) / pixels.new_tensor(self.deviation)
        layers = self.layers(scaled.permute(0, 3, 1, 2))
        red, green, blue = pixels.unbind(3)
        plant = ((green > red) & (2 * green - red - blue > 20)).float()[:, None]
        stride = 1 if layers[-1].ndim == 4 else 2  # the last three stages, or every other block
        pooled = torch.cat([_pooled(layer, plant, grid) for layer in layers[::-stride][:3]], 1)
        return pooled.half().cpu().numpy()


def from_transformers(folder: Path, colour: Mapping[str, Any]) -> Network:
    from transformers import AutoModel
    from transformers.utils import logging

    logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    device = str(choose_device(None))
    model = AutoModel.from_pretrained(folder, use_safetensors=True, trust_remote_code=False)
    stretch = {"interpolate_pos_encoding": True} if model.config.model_type == "vit" else {}
    run = partial(model.to(device).float().eval(), output_hidden_states=True, **stretch)
    return Network(lambda x: run(x).hidden_states[1:], colour["image_mean"], colour["image_std"], device)


def from_timm(config: Mapping[str, Any], weights: Path) -> Network:
    if config["architecture"] not in _RESNETS:
        raise ValueError(f"of timm's models, only {', '.join(_RESNETS)} are known")
    device, colour = str(choose_device(None)), config["pretrained_cfg"]
    return Network(partial(resnet_stages, load_file(weights, device)), colour["mean"], colour["std"], device)


def resnet_stages(weights: Mapping[str, Tensor], x: Tensor) -> list[Tensor]:
    """The outputs of a ResNet's four stages, each [image, channel, down, across], from timm's weights.

    timm itself needs torchvision, and PyPI's build of that does not import beside a CPU build of torch.
    """

    def layer(x: Tensor, conv: str, norm: str, stride: int) -> Tensor:
        kernel = weights[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        mean, variance, scale, shift = (
            weights[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias")
        )
        return functional.batch_norm(x, mean, variance, scale, shift)

    def block(x: Tensor, name: str, stride: int) -> Tensor:
        depth = 3 if f"{name}.conv3.weight" in weights else 2
        y = x
        for at in range(1, depth + 1):  # The last layer but one is the first 3x3, and takes the stride.
            y = layer(y, f"{name}.conv{at}", f"{name}.bn{at}", stride if at == depth - 1 else 1)
            y = y.relu() if at < depth else y
        if f"{name}.downsample.0.weight" in weights:
            x = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return (x + y).relu()

    x = functional.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, stride=2, padding=1)
    outputs = []
    for stage in range(1, 5):
        for index in range(len({key.split(".")[1] for key in weights if key.startswith(f"layer{stage}.")})):
            x = block(x, f"layer{stage}.{index}", 2 if stage > 1 and index == 0 else 1)
        outputs.append(x)
    return outputs


def _pooled(layer: Tensor, plant: Tensor, grid: int) -> Tensor:
    """A layer's class token if it has one, its mean over the image, and its mean over what is green.

    A seedling may fill a twentieth of its picture, and the plain mean then describes the soil.
    """
    if layer.ndim == 4:  # [image, channel, down, across]
        grid, layer = layer.shape[2], layer.flatten(2).transpose(1, 2)
    tokens = functional.layer_norm(layer, layer.shape[2:])  # [image, token, channel]
    patches = tokens[:, -grid * grid :]
    weights = functional.adaptive_avg_pool2d(plant, grid).flatten(1)[..., None] + 0.01
    means = [patches.mean(1), (patches * weights).sum(1) / weights.sum(1)]
    return torch.cat([tokens[:, 0], *means] if tokens.shape[1] > grid * grid else means, 1)

"""A ResNet, run straight from weights in the layout that timm and torchvision share."""

from collections.abc import Mapping

from torch import Tensor
from torch.nn import functional

ARCHITECTURES = tuple(f"resnet{depth}" for depth in (18, 34, 50, 101, 152))


def stages(weights: Mapping[str, Tensor], x: Tensor) -> list[Tensor]:
    """The outputs of the four stages, each [image, channel, down, across]."""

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

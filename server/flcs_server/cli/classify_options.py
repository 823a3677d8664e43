"""The arguments and options that the `classify` commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Examples = Annotated[
    Path, Argument(metavar="EXAMPLES", help="A folder with a folder for each class, a CSV or an .npz.")
]
Classifier = Annotated[Path, Argument(metavar="CLASSIFIER", help="The file that `fit` wrote.")]
Features = Annotated[str, Option(metavar="KIND", help="auto, backbone, measurements or pixels.")]
Method = Annotated[
    str,
    Option(
        metavar="NAME",
        help="auto, linear-svm, rbf-svm, crc, llc, src, self-supervised (the paper's), "
        "self-supervised-neighbours or self-supervised-discriminant.",
    ),
]
Backbone = Annotated[
    str | None,
    Option(metavar="NAME|DIR", help="A Hugging Face image model. Default: facebook/dinov2-small."),
]
Sampler = Annotated[Path | None, Option(metavar="FILE", help="For measurements. Default: the starter.")]
Rate = Annotated[float, Option(metavar="R", help="Measurements for each value of an image.")]
Unknown = Annotated[
    float | None,
    Option(
        metavar="SHARE",
        help="Answer 'unknown' for what fits no class, and for this share of known images, such as 0.05.",
    ),
]
Images = Annotated[Path | None, Option(metavar="FOLDER", help="Where a CSV's files are. Default: beside it.")]
Column = Annotated[str | None, Option(metavar="NAME", help="The heading of a CSV's labels.")]
Seed = Annotated[int, Option(min=0, metavar="N", help="Of the splits and folds.")]
Splits = Annotated[int, Option(min=1, max=100, metavar="N", help="How many random splits.")]
Regions = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="Repeatable; '' is the whole frame. Default: all of the node's regions."),
]

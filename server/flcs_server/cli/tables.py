"""`flcs-server tables`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from flcs_shared.console import INTERRUPTED, say
from flcs_shared.extras import require

RATES = (0.1, 0.07, 0.05, 0.02, 0.01)


class Published(StrEnum):
    PLANTS = "plants"
    FACES = "faces"


def tables(
    folder: Annotated[Path, typer.Argument(help="Images to train on. Some are held out to test on.")],
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="For the tables, pictures and models.")],
    test: Annotated[
        list[Path] | None, typer.Option(metavar="FOLDER", help="More images to test on. Repeatable.")
    ] = None,
    images: Annotated[int, typer.Option(min=1, help="In each test set. The paper has 1000.")] = 32,
    width: Annotated[int, typer.Option(help="Channels at 4x4. The paper has 512.")] = 64,
    steps: Annotated[int, typer.Option(min=1, help="Batches that each model trains for.")] = 2000,
    share: Annotated[
        bool,
        typer.Option(help="Lower rates keep the highest rate's Rebuilder, and take a quarter of the steps."),
    ] = True,
    rate: Annotated[list[float] | None, typer.Option(help="Repeatable. Default: the paper's five.")] = None,
    published: Annotated[Published, typer.Option(help="The paper's figures to quote.")] = Published.PLANTS,
) -> None:
    """Make the FLCS paper's Tables 1 to 4 from your images. Run it again after Ctrl-C to resume."""
    require("bench", "torch", "cv2", "skimage", "pywt")
    from flcs_model.paper.tables.methods import Budget
    from flcs_model.paper.tables.run import make_tables

    budget = Budget(width, steps, share, tuple(sorted(set(rate or RATES), reverse=True)))
    try:
        print(make_tables(folder, test or [], out, budget, images, published), end="")
    except KeyboardInterrupt:
        say("Interrupted. Run the same command again to resume.")
        raise typer.Exit(INTERRUPTED) from None
    say(f"Wrote tables.md, results.json and the picture grids to {out}.")

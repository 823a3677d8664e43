"""flcs-server benchmark"""

import time
from pathlib import Path
from typing import Annotated

import typer

from flcs_server.cli.options import JsonOption, ModelOption, RefineOption
from flcs_shared.errors import InputError
from flcs_shared.extras import require
from flcs_shared.terminal.console import say


def benchmark(
    folder: Annotated[Path, typer.Argument(help="A time-lapse: images in natural name order.")],
    model: ModelOption = None,
    as_json: JsonOption = False,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="For the report; new or empty. Default: flcs-benchmark/TIME."),
    ] = None,
    size: Annotated[
        str | None, typer.Option(metavar="WxH", help="Default: 640 wide at the first image's aspect.")
    ] = None,
    frames: Annotated[int, typer.Option(min=1, metavar="N", help="Use the first N images.")] = 96,
    codecs: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="Some of flcs, jpeg, webp, avif, x264, x265, x265-444, svt-av1."),
    ] = None,
    qualities: Annotated[
        str | None, typer.Option(metavar="Q,Q", help="flcs qualities. Default: those that span 29-33 dB.")
    ] = None,
    refine: RefineOption = None,
    peers: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Reuse the other codecs' curves from a results.json of these frames."
        ),
    ] = None,
    pictures: Annotated[bool, typer.Option(help="Draw the plots and the crops.")] = True,
) -> None:
    """Compare flcs with JPEG, WebP, AVIF and video codecs on your own frames."""
    require("bench")
    names, steps = _codec_names(codecs), _qualities(qualities)
    from flcs_model.load import load_model
    from flcs_server.bench import report, run
    from flcs_server.bench.clip import load_clip
    from flcs_server.bench.ours import Flcs
    from flcs_server.times import file_stamp
    from flcs_shared.images.resize import parse_size

    clip = load_clip(folder, parse_size(size), frames)
    ours = Flcs(load_model(model), refine) if "flcs" in names else None
    out = out or Path("flcs-benchmark", file_stamp(time.time()))
    others = [name for name in names if name in run.PEERS]
    results = run.benchmark(clip, out, ours, others, qualities=steps, earlier=peers, pictures=pictures)
    print(report.to_json(results) if as_json else report.render(results))
    say(f"The report is in {out}.")


def _codec_names(text: str | None) -> list[str]:
    from flcs_server.bench.codec import NAMES

    chosen = set(text.lower().replace(",", " ").split() if text is not None else NAMES)
    if not chosen or not chosen <= set(NAMES):
        raise InputError(f"--codecs {text} is not a list of known codecs. Choose from {','.join(NAMES)}.")
    return [name for name in NAMES if name in chosen]


def _qualities(text: str | None) -> list[int]:
    words = (text or "").replace(",", " ").split()
    if not set(words) <= {str(quality) for quality in range(1, 101)}:
        raise InputError(f"--qualities {text} is not a list of numbers from 1 to 100, such as 35,45,55,65.")
    return [int(word) for word in words]

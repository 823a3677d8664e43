"""Measures every method at every rate on every test set. Each result is a file, so a run can resume."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from flcs_model.evaluate import check_rate
from flcs_model.metrics import psnr, ssim
from flcs_model.paper.model import from_signal, rows_at, to_signal
from flcs_model.paper.networks import Config
from flcs_model.tables import report
from flcs_model.tables.methods import METHODS, Budget, Methods
from flcs_model.training.footage import are_photos, shuffled
from flcs_shared.codec.tiles import TILE, from_tiles, to_tiles
from flcs_shared.errors import InputError, ModelError
from flcs_shared.images.files import list_images, read_image
from flcs_shared.images.resize import Rgb, resize
from flcs_shared.storage import npz
from flcs_shared.storage.files import claim_folder, read_text, write_whole
from flcs_shared.terminal.console import progress, say

_BATCH = {"cpu": 32, "cuda": 500}
_SHOWN = 6  # images in a grid
_MAX_RESULT_BYTES = 1 << 20

MAX_TRAINING = 19_200  # as in the paper


def make_tables(
    folder: Path, tests: Sequence[Path], out: Path, budget: Budget, count: int, published: str
) -> str:
    """Write tables.md, results.json and the grids into `out`, and return the tables."""
    for rate in budget.rates:
        check_rate(rate)
        Config(rows_at(rate), budget.width)
    others = {str(test): sample(test, count) for test in tests}
    training, held = split(folder, count, tests)
    sets = {f"{folder}, held out": held, **others}
    _claim(out, asdict(budget) | {"training images": npz.digest({"images": training})})
    methods = Methods(training, out / "models", budget)
    cells: report.Cells = {}
    for number, (method, rate) in enumerate((m, r) for m in METHODS for r in budget.rates):
        prepared = None
        for name, test in sets.items():
            path = out / "results" / f"{method}-{rate:g}-{npz.digest({'images': test})}.npz"
            if (cell := _recall(path)) is None:
                prepared = prepared or methods.prepare(method, rate)
                cell = _measure(*prepared, test)
                write_whole(path, npz.pack({k: np.array(v) for k, v in asdict(cell).items()}), 0o644)
                place = f"{number + 1} of {len(METHODS) * len(budget.rates)}"
                say(f"{place}: {method} at rate {rate:g} on {name}: {cell.psnr:.2f} dB")
            cells[name, method, rate] = cell
    originals = {name: (len(test), _shown(test)) for name, test in sets.items()}
    return report.write(out, report.Study(budget, len(training), originals, cells, published))


def _claim(out: Path, settings: dict[str, object]) -> None:
    """Start in an empty folder, or resume one that was started with the same settings."""
    path, text = out / "settings.json", json.dumps(settings)
    if not path.exists():
        claim_folder(out)
        write_whole(path, text.encode(), 0o644)
    elif (before := read_text(path, _MAX_RESULT_BYTES).strip()) != text:
        raise InputError(
            f"{out} was started with other images or options: {before}. "
            "Repeat that command to resume it, or choose another `out`.",
            "out",
        )
    for name in ("models", "results"):
        (out / name).mkdir(exist_ok=True)


def _recall(path: Path) -> report.Cell | None:
    try:
        data = npz.read_file(path, limit=_MAX_RESULT_BYTES, what="result")
        arrays = npz.unpack(data, limit=_MAX_RESULT_BYTES, what="result")
    except ModelError:  # missing or damaged
        return None
    shown = arrays.pop("shown")
    return report.Cell(shown=shown, **{name: value.item() for name, value in arrays.items()})


def _measure(phi: Tensor, recover: Callable[[Tensor], Tensor], test: Rgb) -> report.Cell:
    ys = (to_signal(to_tiles(np.concatenate(test))).to(phi.device) @ phi.T).split(_BATCH[phi.device.type])
    clock = time.perf_counter if phi.is_cuda else time.process_time
    if phi.is_cuda:
        recover(ys[0]).cpu()  # the first call loads kernels, which takes longer than the work
    begun = clock()
    tiles = from_signal(torch.cat([recover(y) for y in progress(ys, "Recovering")]))
    seconds = (clock() - begun) / len(test)
    rebuilt = from_tiles(tiles, len(test) * TILE, TILE).reshape(test.shape).copy()
    scores = [float(np.mean(list(map(metric, test, rebuilt)))) for metric in (psnr, ssim)]
    return report.Cell(scores[0], scores[1], seconds, int(phi.is_cuda), _shown(rebuilt))


def _shown(pictures: Rgb) -> Rgb:
    return pictures[:: -(-len(pictures) // _SHOWN)]


def split(folder: Path, count: int, tests: Sequence[Path] = ()) -> tuple[Rgb, Rgb]:
    """Training images and `count` test images, a fifth at most: at random, or a time-lapse's last.

    Files that are also in a folder of `tests` are left out.
    """
    reserved = {path.resolve() for test in tests for path in list_images(test)}
    paths = [path for path in list_images(folder) if path.resolve() not in reserved]
    if len(paths) < 5:
        apart = " outside the test folders" if tests else ""
        raise InputError(
            f"{folder} has {len(paths)} images{apart}, too few to train and test on. Give at least 5."
        )
    paths = shuffled(paths) if are_photos(paths) else paths
    held = min(count, len(paths) // 5)
    return _read(folder, _spread(paths[:-held], MAX_TRAINING)), _read(folder, paths[-held:])


def sample(folder: Path, count: int) -> Rgb:
    """Up to `count` images, evenly spread over the folder in name order."""
    return _read(folder, _spread(list_images(folder), count))


def _spread(paths: Sequence[Path], count: int) -> list[Path]:
    return [
        paths[index] for index in np.linspace(0, len(paths) - 1, min(count, len(paths))).round().astype(int)
    ]


def _read(folder: Path, paths: Sequence[Path]) -> Rgb:
    images = []
    for path in progress(paths, f"Reading {folder}"):
        try:
            image = read_image(path)
        except InputError as error:
            say(f"Skipped: {error}")
            continue
        side = min(image.shape[:2])
        top, left = ((whole - side) // 2 for whole in image.shape[:2])
        images.append(resize(image[top : top + side, left : left + side], (TILE, TILE)))
    if not images:
        raise InputError(f"Too few of the images in {folder} could be read.")
    return np.stack(images)

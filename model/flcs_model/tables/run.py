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
from flcs_model.tables import images, report
from flcs_model.tables.methods import METHODS, Budget, Methods
from flcs_shared.codec.tiles import TILE, from_tiles, to_tiles
from flcs_shared.errors import InputError, ModelError
from flcs_shared.images.resize import Rgb
from flcs_shared.storage import npz
from flcs_shared.storage.files import claim_folder, read_text, write_whole
from flcs_shared.terminal.console import progress, say

_BATCH = {"cpu": 32, "cuda": 500}
_SHOWN = 6  # images in a grid
_MAX_RESULT_BYTES = 1 << 20


def make_tables(
    folder: Path, tests: Sequence[Path], out: Path, budget: Budget, count: int, published: str
) -> str:
    """Write tables.md, results.json and the grids into `out`, and return the tables."""
    for rate in budget.rates:
        check_rate(rate)
        Config(rows_at(rate), budget.width)
    others = {str(test): images.sample(test, count) for test in tests}
    training, held = images.split(folder, count, tests)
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

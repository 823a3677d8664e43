"""Gives both presets' steps of reconstruction one shape, for `Problem`."""

import torch
from torch import Tensor

from flcs_model.field import refine
from flcs_model.field.evidence import Evidence
from flcs_model.field.model import FieldModel
from flcs_model.model import Model
from flcs_model.paper.model import PaperModel
from flcs_shared.codec.layout import BLOCK, Floats, Grid
from flcs_shared.codec.tiles import TILE
from flcs_shared.codec.unpack import DecodedSlice


class FieldSteps:
    def __init__(self, model: Model, evidence: Evidence) -> None:
        assert isinstance(model, FieldModel)
        self._problem = refine.Problem(model.phi, model.decoder, evidence)
        self.solve, self.misfit = self._problem.solve, self._problem.misfit

    def refine(self, z: Tensor, steps: int) -> Tensor:
        return self._problem.refine(z, torch.tensor(steps))

    def image(self, z: Tensor) -> Tensor:
        return self._problem.image(self._problem.correction(z))[0].permute(1, 2, 0) + 128


class PaperSteps:
    def __init__(self, model: PaperModel, y: Floats, across: int) -> None:
        self._model, self._y, self._across = model, model.from_node(y.T), across

    def solve(self) -> Tensor:
        z: Tensor = self._model.networks["solver"](self._y)[0]
        return z

    def misfit(self, z: Tensor) -> Tensor:
        return self._model.misfit(z, self._y)

    def refine(self, z: Tensor, steps: int) -> Tensor:
        return self._model.refine(z, self._y, steps)

    def image(self, z: Tensor) -> Tensor:
        tiles = self._model.rebuild(z).reshape(-1, self._across, 3, TILE, TILE)
        return (tiles.permute(0, 3, 1, 4, 2).reshape(-1, self._across * TILE, 3) + 1) * 127.5


Steps = FieldSteps | PaperSteps


def of_exact(model: Model, y: Floats) -> Steps:
    """From unquantised measurements [row, down, across]."""
    if isinstance(model, PaperModel):
        return PaperSteps(model, y.reshape(len(y), -1), y.shape[2])
    values = torch.from_numpy(y).to(model.device)
    return FieldSteps(model, Evidence.exact(values[None], torch.ones_like(values)))


def of_slice(model: Model, piece: DecodedSlice, grid: Grid) -> Steps:
    if isinstance(model, PaperModel):
        return PaperSteps(model, piece.y * piece.step, -(-grid[1] * BLOCK // TILE))
    return FieldSteps(model, Evidence.of([piece], grid, model.device))

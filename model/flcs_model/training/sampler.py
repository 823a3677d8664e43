"""Training the node's side: code some clips, learn from them, and code the next with what was learned."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from flcs_model.training.context import ContextNet, examples
from flcs_model.training.footage import Clip
from flcs_model.training.muon import Muon
from flcs_model.training.simulate import draw_quality, simulate
from flcs_shared.codec.sampler import SAMPLER_VERSION, FieldSampler
from flcs_shared.storage.npz import Arrays

_POOL = 120_000  # blocks
_BATCH = 1024
_REUSE = 4  # how often a block is drawn, on average


def untrained_sampler(phi: Arrays) -> FieldSampler:
    return FieldSampler({"version": np.array(SAMPLER_VERSION, np.int16), **phi, **ContextNet().arrays()})


class SamplerTrainer:
    def __init__(self, sampler: FieldSampler, clips: Iterator[Clip], rng: np.random.Generator) -> None:
        self.sampler, self._clips, self._rng = sampler, clips, rng
        self._net = ContextNet.of(sampler)
        weights = [p for name, p in self._net.named_parameters() if name.endswith("weight")]
        others = [p for name, p in self._net.named_parameters() if not name.endswith("weight")]
        self._optimiser = Muon(weights, others, decay=0.03)
        self._pool: Tensor | None = None
        self._filled = 0

    def step(self, rate: float) -> None:
        """Code one more clip, and learn for as long as its blocks are worth."""
        fresh = self._collect()
        assert self._pool is not None
        for _ in range(-(-fresh * _REUSE // _BATCH)):
            drawn = torch.from_numpy(self._rng.integers(0, min(self._filled, _POOL), _BATCH))
            bits, waste = self._net(self._pool.index_select(0, drawn))
            self._optimiser.step((bits + waste) / 50, rate)
        self.sampler = FieldSampler({**self.sampler.arrays, **self._net.arrays()})

    def _collect(self) -> int:
        before = self._filled
        frames = list(simulate(self.sampler, next(self._clips), draw_quality(self._rng)))
        usual = np.median([frame.size for frame in frames])
        self._net.flag_counts *= 0.995
        self._net.vector_counts *= 0.995
        for frame in frames:
            # Key frames and cuts are rarer in use than in short clips, and would swamp the rest.
            share = min(1.3 * (usual + 1) / (frame.size + 1), 1)
            rows = examples(frame.trace)
            rows = rows[torch.from_numpy(self._rng.random(len(rows)) < share)]
            if self._pool is None:
                self._pool = torch.empty(_POOL, rows.shape[1], dtype=torch.int16)
            self._pool[torch.arange(self._filled, self._filled + len(rows)) % _POOL] = rows
            self._filled += len(rows)
            if share > 0.7:
                self._net.count_motion(frame.trace)
        return self._filled - before

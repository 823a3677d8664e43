"""The fuzz targets stay in step with the parsers, and pass their seeds and a few seeded mutations."""

import importlib
import random
from pathlib import Path

import pytest


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(("name", "mutations"), [("packets", 300), ("body", 12), ("sampler", 3)])
def test_only_documented_errors_escape(name, mutations, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "fuzz")
    target, chance = importlib.import_module(f"{name}_target"), random.Random(0)
    seeds = list(target.seeds())
    assert len(seeds) >= 5
    for seed in seeds:
        target.check(seed)
        for _ in range(mutations):
            mutant = bytearray(seed)
            mutant[chance.randrange(len(seed))] = chance.randrange(256)
            target.check(bytes(mutant))

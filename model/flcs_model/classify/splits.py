"""Seeded draws of samples that keep the classes' shares."""

import numpy as np

from flcs_model.classify.arrays import Indices


def ranks(targets: Indices, seed: int) -> Indices:
    """Each sample's place in a shuffle of its class."""
    order = np.lexsort((np.random.default_rng(seed).random(len(targets)), targets))
    places = np.empty_like(order)
    places[order] = np.arange(len(order)) - np.searchsorted(targets[order], targets[order])
    return places


def split(
    targets: Indices, seed: int, share: float = 0.5, per_class: int | None = None
) -> tuple[Indices, Indices]:
    """Training and test samples. Each class has one to train on and, if it has a second, one to test.

    The test samples are shuffled, so that their order tells a method nothing.
    """
    sizes = np.bincount(targets)[targets]
    wanted = np.floor(share * sizes + 0.5) if per_class is None else per_class
    training = ranks(targets, seed) < np.minimum(wanted, sizes - 1).clip(1)
    return np.flatnonzero(training), np.random.default_rng(seed).permutation(np.flatnonzero(~training))


def at_most(targets: Indices, count: int, seed: int) -> Indices:
    """About `count` samples, and up to five of each class whatever the count."""
    sizes = np.bincount(targets)[targets]
    return np.flatnonzero(ranks(targets, seed) < np.maximum(sizes * (count / len(targets)), 5))


def folds(targets: Indices, count: int, seed: int) -> list[tuple[Indices, Indices]]:
    """The only sample of a class is never held out, so every fold trains on every class."""
    dealt = np.lexsort((ranks(targets, seed), targets))
    dealt = dealt[np.bincount(targets)[targets[dealt]] > 1]
    everything = np.arange(len(targets))
    return [(np.setdiff1d(everything, held), held) for at in range(count) if len(held := dealt[at::count])]

"""The learned parts: Sampler, Solver, Rebuilder, refinement and training."""

BEFORE, AFTER = 1, 3  # how many frames on each side of its own the second pass sees
NEIGHBOURS = (*range(-BEFORE, 0), *range(1, AFTER + 1))

"""The learned parts: Sampler, Solver, Rebuilder, refinement and training."""

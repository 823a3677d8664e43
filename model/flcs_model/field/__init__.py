"""The `field` preset, which is the product: a lapped Sampler, and a convolutional Solver and Rebuilder."""

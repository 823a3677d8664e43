"""The `paper` preset: FLCS as its paper describes it, on 64x64 tiles."""

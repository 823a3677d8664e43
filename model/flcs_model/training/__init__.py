"""Learning a model from a folder of frames."""

def classify() -> None:
    """Not written yet."""

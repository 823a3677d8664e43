def reprocess() -> None:
    """Not written yet."""

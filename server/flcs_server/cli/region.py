def region() -> None:
    """Not written yet."""

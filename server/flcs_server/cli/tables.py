def tables() -> None:
    """Not written yet."""

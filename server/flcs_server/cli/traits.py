def traits() -> None:
    """Not written yet."""

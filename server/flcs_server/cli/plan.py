def plan() -> None:
    """Not written yet."""

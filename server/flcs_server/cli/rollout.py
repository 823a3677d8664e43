def rollout() -> None:
    """Not written yet."""

def password() -> None:
    """Not written yet."""

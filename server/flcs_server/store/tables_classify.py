"""The tables of classifiers and their labels."""

VERSION_1: list[str] = []

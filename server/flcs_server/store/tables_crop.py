"""The tables of regions, traits and alerts."""

VERSION_1: list[str] = []

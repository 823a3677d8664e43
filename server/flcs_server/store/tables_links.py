"""The tables of one-way links."""

VERSION_1: list[str] = []

"""The tables of audits and rollouts."""

VERSION_1: list[str] = []

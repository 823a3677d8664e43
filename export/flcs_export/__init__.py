"""Turns a model into the file that a node runs."""

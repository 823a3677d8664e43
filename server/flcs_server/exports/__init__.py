"""Traits as CSV, and frames as named pictures or a video. Each is a stream, so memory does not grow with it.

An export checks its input when it is called, and must be read on the thread that opened the store.
"""

from importlib.metadata import version

SOFTWARE = f"flcs {version('flcs')}"

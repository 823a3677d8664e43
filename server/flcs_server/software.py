"""How exports and Home Assistant name this program."""

from importlib.metadata import version

SOFTWARE = f"flcs {version('flcs')}"

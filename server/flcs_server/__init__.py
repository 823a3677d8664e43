"""The server: ingest, store, reconstruction, traits, alerts and the dashboard."""

from importlib.metadata import version

SOFTWARE = f"flcs {version('flcs')}"

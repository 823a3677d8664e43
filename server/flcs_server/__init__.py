"""The server: ingest, store, reconstruction, traits, alerts and the dashboard."""

"""The server: ingest, store, reconstruction and benchmarks."""

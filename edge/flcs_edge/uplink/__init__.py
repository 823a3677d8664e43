"""Empties the outbox towards the server."""

"""Alerts: their record in the store, the watch for silent nodes, and the ways in which they are told.

The alerts that come from pictures are raised by `watch`.
"""

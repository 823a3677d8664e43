"""Drives each stored frame through reconstruction, traits, alerts, audits and labels."""

"""Audits, which show how good reconstructed frames truly are."""

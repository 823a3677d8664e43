"""The node: cameras, encoder, outbox and uplink."""

"""Frames from links with no way back: mending, storing, and LoRaWAN network servers."""

"""Decoding a folder of packet files, with no broker and no store."""

"""What travels between a node and the server: packets, fragments, protocol messages and one-way parity."""

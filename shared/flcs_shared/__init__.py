"""What the node and the server must agree on."""

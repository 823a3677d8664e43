"""All that a node keeps on its card: the packets that await acknowledgement, and its state."""

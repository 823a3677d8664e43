"""From stored packets to images: chains unpacks, worker reconstructs, and gallery keeps the results."""

"""From stored packets to images: `chains` unpacks, an `engine` reconstructs, and `images` caches."""

"""Classification from a few labelled examples: self-supervised sparse coding, its peers, and features."""

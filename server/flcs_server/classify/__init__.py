"""Classification on the server: labelled examples, labels for stored frames, and the paper's protocol."""

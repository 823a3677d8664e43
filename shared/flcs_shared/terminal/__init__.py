"""What the three command-line programs share."""

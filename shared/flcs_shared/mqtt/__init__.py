"""How either end reaches a broker."""

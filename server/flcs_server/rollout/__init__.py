"""Rollouts, which change a node's model after checking that the new one is better."""

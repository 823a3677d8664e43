"""Models that improve in place: audits show how good frames truly are, and rollouts change the model."""

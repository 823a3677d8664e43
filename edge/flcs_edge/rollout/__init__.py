"""The node's half of a rollout: downloading a sampler and changing to it."""

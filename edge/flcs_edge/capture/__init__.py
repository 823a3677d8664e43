"""From a camera to the outbox, or from a folder of images to a folder of packets."""

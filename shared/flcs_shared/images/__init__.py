"""Image files: reading them, scaling them, and finding when they were taken."""

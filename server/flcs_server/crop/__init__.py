"""What the frames say about the crop: regions, traits over time, and the watch on each camera's view."""

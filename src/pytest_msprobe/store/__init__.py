"""Golden files: where they live, and their format."""

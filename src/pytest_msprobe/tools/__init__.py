"""One folder for each feature. A tool may import golden, shadow, finite and explain, and no other tool."""

"""Two checkpoints: which tensors belong together, and whether they agree."""

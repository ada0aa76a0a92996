"""Compare two checkpoints: pair their tensors, and judge whether each pair agrees."""

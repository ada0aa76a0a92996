"""Checks of torch.compile: which stage is at fault, and whether code recompiles or breaks its graph."""

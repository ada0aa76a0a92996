"""torch.compile, one stage at a time."""

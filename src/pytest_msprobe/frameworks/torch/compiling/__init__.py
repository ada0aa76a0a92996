"""Record and rerun the calls of code that is under torch.compile."""

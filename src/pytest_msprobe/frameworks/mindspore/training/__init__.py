"""Follow a MindSpore training loop: its parameters, gradients and optimizers."""

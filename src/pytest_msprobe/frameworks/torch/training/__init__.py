"""Follow a torch training loop: its parameters, gradients and optimizers."""

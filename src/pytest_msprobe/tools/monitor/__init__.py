"""Judge a training run by its own history."""

"""Single-op tests that reproduce a fault without the model."""

"""Judge a model against the same model in the other framework."""

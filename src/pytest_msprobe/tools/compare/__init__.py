"""The compare check: run a model on two devices, dtypes or frameworks, or beside its rewrite."""

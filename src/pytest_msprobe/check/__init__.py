"""The life cycle that every check shares, with its repros, its ranks and its timeline."""

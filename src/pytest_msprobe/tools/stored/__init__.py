"""Compare and search runs on disk: goldens and msprobe's dumps."""

"""The judge for msprobe's dumps, which list calls and do not say where a tensor came from."""

"""msprobe's dumps and mapping files, of its releases 8 and 26."""

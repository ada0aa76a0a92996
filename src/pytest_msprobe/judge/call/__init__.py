"""Judge one op on its own inputs. Golden, shadow, compare, fuzz and the repros all use this check."""

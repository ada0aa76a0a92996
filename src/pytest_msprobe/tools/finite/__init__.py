"""The finite check: find the first op that makes NaN or infinity, or that raises."""

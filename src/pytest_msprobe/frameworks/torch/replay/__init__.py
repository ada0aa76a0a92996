"""Run a recorded torch call again, or write it as source code."""

"""Run a recorded MindSpore call again, or write it as source code."""

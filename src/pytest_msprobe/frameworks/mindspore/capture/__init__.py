"""Record the calls of a MindSpore model as a trace."""

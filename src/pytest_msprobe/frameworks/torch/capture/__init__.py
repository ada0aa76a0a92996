"""Record the calls of a torch model as a trace."""

"""Record MindSpore's compiled code."""

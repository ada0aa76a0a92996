"""Judge the course of a training run, step by step, against that of its golden."""

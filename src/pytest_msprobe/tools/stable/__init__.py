"""Judge whether a call is stable, with nothing to compare it with but itself."""

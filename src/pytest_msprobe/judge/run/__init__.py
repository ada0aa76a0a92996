"""Judge a run against its golden: pair the ops, track their errors and name the one at fault."""

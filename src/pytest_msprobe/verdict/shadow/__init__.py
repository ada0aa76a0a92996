"""Judge one call against the same call on a baseline. docs/shadow.md explains each number."""

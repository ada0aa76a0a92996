"""Goldens and dumps: where they live, and their formats. This module loads in every pytest run."""

REPROS = "repros"

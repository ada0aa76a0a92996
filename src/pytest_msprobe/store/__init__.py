"""Golden files: where they live, and their format. This module loads in every pytest run."""

REPROS, REPRO_MARK = "repros", ".msprobe-repros"

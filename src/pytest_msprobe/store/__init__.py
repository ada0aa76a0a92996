"""Where goldens and dumps live on disk, and how they are read and written.

This module loads in every pytest run, so it imports nothing.
"""

REPROS = "repros"

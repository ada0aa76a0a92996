"""Find the first commit at which a test fails, in a worktree of its own.

Three processes take part: ``search`` starts ``git bisect run``, that starts ``step`` for each commit, and
that starts pytest with ``pytest_plugin``. They share a ``Plan``.
"""

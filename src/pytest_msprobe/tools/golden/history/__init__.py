"""Record a training run's history, and judge it step by step against that of its golden.

``recorder`` and ``values`` record it. ``judge`` compares two histories, with the help of ``pairing``,
``limits``, ``updates`` and ``symptoms``. ``merge`` joins that verdict with the one on the run's ops, and
``curves`` makes the report's plots.
"""

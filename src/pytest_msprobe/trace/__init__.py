"""The data that every check works on: the trace of a run, and the fingerprints that stand in for tensors.

Start with ``records``, which defines a trace, and ``fingerprint``, which summarises a tensor. ``builder``
grows a trace while a model runs, and ``options`` and ``selection`` decide which ops go into it. ``history``
holds what each training step left. The other modules name, query or transform traces. Nothing here imports a
framework.
"""

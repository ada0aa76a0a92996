"""Run a recorded torch call again, or write it as source code.

``call.py`` is the entry. It holds a ``snapshot`` of the call, and hands it to ``rerun`` for the judge, to
``vary`` for fuzzing and shrinking, and to ``source_code`` for a repro. ``execute`` makes the actual call.
``plain/`` measures how much a sound kernel may round, and ``screen/`` checks large calls cheaply.

Throughout, a slot is the name of one tensor of a call, such as "0", "weight", "out.1" or "grad.0".
"""

"""Plain NumPy code for MindSpore's primitives, by their names. ``autograd`` supplies the gradients.

Each takes the primitive's arguments, and its constructor's as keywords. It raises NotImplementedError for
arguments that it does not cover, and MindSpore's CPU kernel is then used.
"""

from pytest_msprobe.frameworks.mindspore.references import arithmetic, layers, movement

BUILT_IN = arithmetic.TABLE | layers.TABLE | movement.TABLE

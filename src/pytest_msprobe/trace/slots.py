"""Slots: the names of an op's tensors. They are stored in goldens, so their spelling is fixed.

An argument's slot is its position or keyword (``0``, ``weight``), and a result's is ``out`` or ``out.1``.
``grad.0`` is the gradient of slot ``0``. ``after.0`` is argument ``0`` once the op has written to it.
"""

_GRADIENT = "grad."
_WRITTEN = "after."


def gradient_slot(slot: object) -> str:
    """Return the slot of the gradient of ``slot``."""
    return f"{_GRADIENT}{slot}"


def is_gradient_slot(slot: str) -> bool:
    return slot.startswith(_GRADIENT)


def forward_slot(slot: str) -> str:
    """Return the slot whose gradient this is. Any other slot is returned as it is."""
    return slot.removeprefix(_GRADIENT)


def written_slot(slot: object) -> str:
    """Return the slot of argument ``slot`` after the op has written to it."""
    return f"{_WRITTEN}{slot}"


def is_written_slot(slot: str) -> bool:
    return slot.startswith(_WRITTEN)


def argument_slot(slot: str) -> str:
    """Return the slot that a written argument had before the call. Other slots are unchanged."""
    return slot.removeprefix(_WRITTEN)

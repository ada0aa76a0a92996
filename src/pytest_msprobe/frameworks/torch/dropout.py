"""Turn dropout off in a call's arguments, and leave the rest of training mode on."""

from typing import Any

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_RATE = {
    "scaled_dot_product_attention": ("4", "dropout_p"),
    "multi_head_attention_forward": ("10", "dropout_p"),
}


def without_dropout(name: str, named: dict[str, Any]) -> dict[str, Any]:
    keys: tuple[str, ...] = _RATE.get(name, ())
    if "dropout" in name:
        keys = ("1", "p")
    elif name in _RECURRENT:  # the rate is the only float, at a position that depends on packing
        keys = tuple(key for key, value in named.items() if isinstance(value, float))
    return named | {key: 0.0 for key in keys if key in named}

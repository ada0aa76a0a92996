"""Remove secrets, addresses and paths from settings and logs before they are shown or saved.

Such values must not leave a machine, and they never explain why two machines compute different results. The
patterns whose names end in _NAME match the name of a setting in snake_case. The others match its value.
"""

from __future__ import annotations

import re

HIDDEN = "<hidden>"
PATH = "<path>"

_SECRET_NAME = re.compile(
    r"passw|passphrase|secret|credential|api_?key|access_?key|private_?key|webhook|connection_string"
    r"|(^|_)(pass|pwd|pw|auth|authorization|bearer|cookie|creds?|dsn|pat|ak|sk|headers?)(_?\d*|_.)$"
    r"|(token|key)(_?\d*|_.|_id|_value|_prod|_dev|_read|_write)$|(api|auth|access|ssh)_(tokens|keys)$"
)
_SECRET_SECTION_NAME = re.compile(r"secret|credential|passw|(^|_)(auth|headers|api_keys)$")
_HARMLESS_NAME = re.compile(
    r"(^|_)((pad|[beu]os|eo[dt]|unk|g?mask|sep|cls|special|per|start|end|stop|image|video|max|min|num)_token"
    r"(_id)?|(input|label|prompt|text|json|data|response|answer|metric|sort|reward|image)_key)$"
)
_SECRET = re.compile(
    r"\b(hf_|sk-|gh[opsu]_|github_pat_|glpat-|xox.-|AKIA|AIza|eyJ)[\w-]{8,}|-----BEGIN|\b(Bearer|Basic) "
    r"|(?i:passw|secret|token|api.?key)\w*[\"']?\s*[=:]"
)
_RANDOM_KEY = re.compile(r"(?=[a-z+]*\d)(?=[\d+]*[a-z])[a-z\d+]{20,}|[\da-f]{8}(-[\da-f]{4}){3}-", re.I)
_CLASS_LIKE = re.compile(r"(?=(.*[A-Z][a-z]{4}){2})([A-Z][a-z]{2,}|[A-Z]|\d)+")  # CamelCase is no key
_REVISION_NAME = re.compile(r"revision|commit|sha\d*$")
_ADDRESS_NAME = re.compile(
    r"(^|_)(host(name|file)?s?|addr(ess)?|ports?|ips?|ur[il]|endpoint|proxy|ifname|iface|hca|master"
    r"|server|node_?list|node_rank|machine_rank|rdzv_id|job_id|device_id|user(name)?|entity|email)$"
    r"|_port_range$"
)
_ADDRESS = re.compile(
    r"://|\S@\S|^localhost\b|\b\d{1,3}(\.\d{1,3}){3}\b|^[a-z][\w.-]*:\d{4,5}$"
    r"|\.(com|org|net|cn|io|local|internal)$"
)
_PATH_NAME = re.compile(
    r"(paths?|dirs?|directory|folder|(?<!pro)files?|home|root)$|^(save|load|out|output)$"
    r"|(^|_)(logs?|preload|ckpt)$"
)
_HUB_NAME = re.compile(r"name_or_path$|model_path$|(model|tokenizer|dataset|repo)(_name|_id)?$")
_PATH = re.compile(
    r"^(~|\.{0,2}/|\.{1,2}$|\$\w+/|<computed>/)|[=:]/|/.*/|/$|^[A-Za-z]:\\|\\\w.*\\"
    r"|\.(py|sh|jsonl?|ya?ml|txt|csv|log|pth?|bin|ckpt|safetensors|model|parquet|mindrecord|np[yz])$"
)
_LOADS_NAME = re.compile(r"(^|_)(load|resume|pretrained|init|deepspeed)(_|$)")
_SWITCH = re.compile(r"true|false|none|null", re.I)
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)(e[-+]?\d+)?", re.I)


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def is_address(text: str) -> bool:
    return bool(_ADDRESS.search(text))


def _snake_case(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()).strip("_")


def is_secret(name: str) -> bool:
    """Whether a setting's dotted name, or the name of a section above it, marks it as a secret."""
    *sections, own = map(_snake_case, name.split("."))
    if any(_SECRET_SECTION_NAME.search(section) for section in sections):
        return True
    return bool(_SECRET_NAME.search(own)) and not _HARMLESS_NAME.search(own)


def redact_word(text: str, *, allow_random: bool = False) -> str:
    """Return one word as it is, or a placeholder if it looks like a secret, an address or a path.

    A long run of letters and digits counts as a key, unless ``allow_random`` is set, as it is for a commit
    hash.
    """
    if _SECRET.search(text) or is_address(text):
        return HIDDEN
    if _PATH.search(text):
        return PATH
    found = (match[0] for match in _RANDOM_KEY.finditer(text))
    return text if allow_random or all(map(_CLASS_LIKE.fullmatch, found)) else HIDDEN


def public_value(name: str, words: list[str]) -> str | None:
    """Return a setting's value as it may be shown, or None if nothing that could matter is left of it."""
    own = _snake_case(name.rpartition(".")[2])
    if _PATH_NAME.search(own) and "".join(words).lower() in ("", "null", "none"):
        return None  # a template leaves its paths empty
    if len(words) == 1 and _SWITCH.fullmatch(words[0]):
        return words[0]
    if own.endswith("token_id") and all(re.fullmatch(r"-?\d{1,6}", word) for word in words):
        return " ".join(words)  # an index into the vocabulary is no secret
    if is_secret(name) or _ADDRESS_NAME.search(own) or _SECRET.search(" ".join(words)):
        return None
    if own.endswith("visible_devices"):  # which cards they are does not matter
        return f"{len(re.findall(r'[^, ]+', ' '.join(words)))} of them"
    kept = _cleaned_words(name, own, words)
    if kept and all(word in (HIDDEN, PATH) for word in kept):
        return PATH if _LOADS_NAME.search(own) else None  # that something is loaded at all does matter
    return " ".join(kept)


def _cleaned_words(name: str, own: str, words: list[str]) -> list[str]:
    """Put placeholders for the secrets, addresses and paths among a setting's words.

    ``own`` is the last part of the dotted ``name``, in snake_case.
    """
    kept = [redact_word(word, allow_random=bool(_REVISION_NAME.search(own))) for word in words]
    if _HUB_NAME.search(_snake_case(name)):  # in a model hub's "owner/model", the slash makes no path
        return kept
    names_a_path = _PATH_NAME.search(own)
    for index, word in enumerate(kept):
        if (names_a_path or re.search(r"[^\d]/", word)) and not is_number(word):
            kept[index] = PATH
    return kept

"""Translate between codes and sentences, for callers that still give or read their reasons in words."""

import re
from importlib import import_module

from pytest_msprobe.judge.skips import Skip, SkipReason

_WORDING = "pytest_msprobe.report.skip_reasons"


def to_words(reason: SkipReason) -> str:
    return str(import_module(_WORDING).sentence(reason))


def from_words(text: str) -> SkipReason:
    for code, template in import_module(_WORDING).SENTENCES.items():
        if template == text:
            return SkipReason(code)
        if "{data}" in template[1:] and "{inner}" not in template:
            found = re.fullmatch("(.*)".join(map(re.escape, template.split("{data}"))), text)
            if found:
                return SkipReason(code, found[1])
    return SkipReason(Skip.OTHER, text)

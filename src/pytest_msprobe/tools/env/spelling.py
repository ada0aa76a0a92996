"""Give one canonical spelling to the names and values of settings that mean the same."""

from __future__ import annotations

import re
from decimal import Decimal, DecimalException

from pytest_msprobe.trace.dtypes import canonical_dtype

_SPELLINGS = {
    "learningrate": "lr baselr",
    "minlearningrate": "minlr lrmin lrend endlr endlearningrate",
    "batchsize": "bs batch trainbatchsize",
    "microbatchsize": "mbs perdevicetrainbatchsize perdevicebatchsize trainmicrobatchsizepergpu",
    "globalbatchsize": "gbs",
    "epochs": "epoch numepochs nepochs maxepochs numtrainepochs totalepochs",
    "steps": "maxsteps trainsteps trainiters maxiters numtrainsteps",
    "warmupsteps": "warmupiters lrwarmupiters lrwarmupsteps numwarmupsteps",
    "warmupratio": "lrwarmupfraction",
    "weightdecay": "wd",
    "dropout": "dropoutrate dropoutprob dropoutp droprate",
    "clipgrad": "gradclip maxgradnorm clipgradnorm gradientclipping",
    "gradientaccumulationsteps": "gradaccum gradaccumsteps accumulationsteps accumulategradbatches",
    "seqlength": "seqlen sequencelength maxseqlen maxseqlength",
    "seed": "randomseed manualseed",
    "dtype": "torchdtype",
    "optimizer": "optim",
    "beta1": "adambeta1",
    "beta2": "adambeta2",
    "adameps": "adamepsilon",
    "tensorparallelsize": "tp tpsize tensormodelparallelsize",
    "pipelineparallelsize": "pp ppsize pipelinemodelparallelsize",
}
_NAMES = {alias: name for name, aliases in _SPELLINGS.items() for alias in aliases.split()}
_WORDS = {
    "true": "1",
    "yes": "1",
    "on": "1",
    "false": "0",
    "no": "0",
    "off": "0",
    "null": "none",
    "~": "none",
}


def canonical_name(name: str) -> tuple[str, ...]:
    """Split a setting's name into canonical parts.

    ``--optim.learning-rate`` and ``OPTIMIZER.LR`` are both ``("optimizer", "learningrate")``.
    """
    parts = (re.sub(r"[-_\s]", "", part).lower() for part in name.split("."))
    return tuple(_NAMES.get(part, part) for part in parts)


def is_hyperparameter(name: str) -> bool:
    return canonical_name(name)[-1] in _SPELLINGS


def canonical_value(text: str) -> tuple[object, ...]:
    """Split a value into canonical words, so that ``1e-3`` equals ``0.001`` and ``on`` ``true``.

    Brackets are ignored, except in an expression such as Megatron's ``([0]*3+[1])*2``.
    """
    if "*" in text:
        return (re.sub(r"""[\s"']""", "", text),)
    return tuple(_canonical_word(word) for word in re.findall(r"""[^\s,|\[\]()"']+""", text.lower()))


def _canonical_word(word: str) -> object:
    word = _WORDS.get(word, word)
    if re.fullmatch(r"((torch|ms|mindspore|mstype)\.)?[a-z]\w+", word):
        return canonical_dtype(word)
    try:
        number = Decimal(word)
    except DecimalException:
        return word
    return number if number.is_finite() else word

"""Compare whatever two surveys both have."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from itertools import zip_longest

from pytest_msprobe.errors import first_few
from pytest_msprobe.judge import limits
from pytest_msprobe.judge.measure import measure
from pytest_msprobe.tools.env.differences import Comparison, Difference, kind_of_fact, kind_of_setting
from pytest_msprobe.tools.env.spelling import name_of, value_of
from pytest_msprobe.tools.env.survey import Draw, Golden, Machine, Survey, Tensor

# The variables that deterministic=True sets for the length of a check.
_DETERMINISM = (
    "CUBLAS_WORKSPACE_CONFIG", "HCCL_DETERMINISTIC", "LCCL_DETERMINISTIC", "CLOSE_MATMUL_K_SHIFT",
    "ATB_LLM_LCOC_ENABLE",
)  # fmt: skip
_UNKNOWN = re.compile(r"<computed>|\$\w")
_Named = dict[tuple[str, ...], tuple[str, str, str]]  # as it was written, its value, and its file


def compare(target: Survey, bench: Survey) -> Comparison:
    """The likeliest cause comes first."""
    judge = _Judge()
    judge.launch(target.launch, bench.launch)
    if target.machine and bench.machine:
        judge.facts(target.machine.facts, bench.machine.facts)
    pairs = [(name, name) for name in target.goldens if name in bench.goldens]
    if len(target.goldens) == len(bench.goldens) == 1:
        pairs = list(zip(target.goldens, bench.goldens, strict=True))
    for ours, theirs in pairs:
        judge.goldens(target.goldens[ours], bench.goldens[theirs], ours)
    for side, (own, other) in enumerate([(target, bench), (bench, target)]):
        alone = [name for name in own.goldens if all(pair[side] != name for pair in pairs)]
        judge.one_sided("the weights, inputs and random calls of", alone)
        if other.machine and not own.machine:
            for name in alone:
                judge.golden_and_machine(own.goldens[name], other.machine, golden_is_target=not side)
    found = judge.result
    found.differences = sorted(dict.fromkeys(found.differences), key=lambda difference: difference.order)
    found.notes = list(dict.fromkeys([*target.notes, *bench.notes, *found.notes]))
    return found


class _Judge:
    def __init__(self) -> None:
        self.result = Comparison()
        self._add = self.result.differences.append

    def one_sided(self, what: str, names: Collection[str]) -> None:
        self._passed_over(f"for want of a counterpart: {what}", names)

    def _passed_over(self, why: str, names: Collection[str]) -> None:
        if names:
            self.result.notes.append(f"not compared, {why} {first_few(list(names))}")

    def facts(self, target: Mapping[str, str], bench: Mapping[str, str], source: str = "") -> None:
        for name in {**target, **bench}:
            ours = target.get(name)
            theirs = bench.get(name)
            kind = kind_of_fact(name)
            self.result.compared += 1
            alike = name.isupper() and ours and theirs and value_of(ours) == value_of(theirs)
            if ours != theirs and not alike:
                self._add(Difference(kind, name, ours, theirs, source=source))

    def golden_and_machine(self, golden: Golden, machine: Machine, *, golden_is_target: bool) -> None:
        """A golden holds the switches as its test had set them, and a machine only their defaults."""
        then = {name: text for name, text in golden.facts.items() if name != "seed"}
        known = {name for key, names in machine.in_goldens.items() if key in then for name in names}
        now = {name: text for name, text in machine.facts.items() if name in known or name in then}
        for name in [name for name in then if then[name] != now.get(name)]:
            switch = name in now and not name.isupper() and kind_of_fact(name) == "switch"
            if switch or (name in _DETERMINISM and name not in now and then.get("deterministic") == "True"):
                self.result.notes.append(
                    f"not compared, as a test may set it: {name} is {then[name]} in the golden, and "
                    f"{now.get(name, 'not set')} in a new process"
                )
                now[name] = then[name]
                self.result.compared -= 1
        self.facts(*((then, now) if golden_is_target else (now, then)))

    def launch(self, target: Mapping[str, dict[str, str]], bench: Mapping[str, dict[str, str]]) -> None:
        """Files of one name are paired. The others count as one file on each side."""
        for name in [name for name in target if name in bench]:
            self._settings(_named(target, [name]), _named(bench, [name]))
        ours = [n for n in target if n not in bench]
        theirs = [n for n in bench if n not in target]
        if ours and theirs:
            self._settings(_named(target, ours), _named(bench, theirs))
        else:
            self.one_sided("the settings of", ours + theirs)

    def _settings(self, target: _Named, bench: _Named) -> None:
        _match_nesting(target, bench)
        _match_nesting(bench, target)
        unknown = []
        for key in {**target, **bench}:
            ours = target.get(key)
            theirs = bench.get(key)
            if not (ours and theirs and value_of(ours[1]) == value_of(theirs[1])):
                name, _, file = ours or bench[key]
                now, then = (side[1] if side else None for side in (ours, theirs))
                self._add(Difference(kind_of_setting(name), name, now, then, source=file))
            elif _UNKNOWN.search(ours[1]):
                unknown.append(ours[0])
                continue
            self.result.compared += 1
        self._passed_over("as only running the script would give their values:", unknown)

    def goldens(self, target: Golden, bench: Golden, source: str) -> None:
        self.facts(target.facts, bench.facts, source)
        self._optimizer(target.optimizer, bench.optimizer, source)
        self._tensors("weights", target.weights, bench.weights, source)
        self._tensors("inputs", target.inputs, bench.inputs, source)
        self._draws(target.draws, bench.draws, source)

    def _optimizer(self, target: list[dict[str, str]], bench: list[dict[str, str]], source: str) -> None:
        """Up to the first step at which they differ."""
        if bool(target) != bool(bench):
            self.one_sided("the optimizer of", [source])
        ours = dict[str, str]()
        theirs = dict[str, str]()
        for step, (now, then) in enumerate(zip(target, bench, strict=False)):
            ours = ours | now
            theirs = theirs | then
            detail = f"after {step} equal step{'s' * (step > 1)}" * bool(step)
            # Another release or framework has other keys.
            names = [n for n in ours if n in theirs and value_of(ours[n]) != value_of(theirs[n])]
            for name in names:
                self._add(Difference("hyperparameter", name, ours[name], theirs[name], detail, source))
            if names:
                break
        self.result.compared += len(ours.keys() & theirs.keys())
        self.one_sided("the optimizer's", sorted(ours.keys() ^ theirs.keys()))

    def _tensors(self, kind: str, target: dict[str, Tensor], bench: dict[str, Tensor], source: str) -> None:
        """Those that only one side has by name are paired in their order, as after a renaming."""
        pairs: list[tuple[str | None, str | None]] = [(name, name) for name in target if name in bench]
        pairs += zip_longest([n for n in target if n not in bench], [n for n in bench if n not in target])
        found = []
        for name, other in pairs:
            ours = target.get(name or "")
            theirs = bench.get(other or "")
            if (detail := _how(ours, theirs) if ours and theirs else "only one side has it") is None:
                self.result.notes.append(f"not compared, as only their shapes were stored: some {kind}")
                continue
            self.result.compared += 1
            if detail:
                found.append((name or other or "", _tensor(ours), _tensor(theirs), detail))
        if found:
            name, now, then, detail = found[0]
            more = f"; {len(found)} of {len(pairs)} {kind} differ" * (len(found) > 1)
            self._add(Difference(kind, name, now, then, detail + more, source))

    def _draws(self, target: list[Draw], bench: list[Draw], source: str) -> None:
        """After the first that differs, all the others do."""
        for number, (ours, theirs) in enumerate(zip_longest(target, bench), 1):
            self.result.compared += 1
            calls = ours.call if ours else None, theirs.call if theirs else None
            if calls[0] != calls[1] or ours.generator != theirs.generator:
                how = "is another call" if calls[0] != calls[1] else "finds its generator in another state"
                detail = f"random call {number} {how if ours and theirs else 'is made on one side only'}"
                self._add(Difference("random calls", (ours or theirs).name, *calls, detail, source))
                return


def _named(files: Mapping[str, dict[str, str]], names: Iterable[str]) -> _Named:
    found: _Named = {}
    for file in sorted(names):
        for name, value in files[file].items():
            first, earlier, source = found.get(key := name_of(name), (name, value, file))
            same = value_of(earlier) == value_of(value)
            found[key] = first, earlier if same else f"{earlier} | {value}", source
    return found


def _match_nesting(flat: _Named, nested: _Named) -> None:
    """``lr`` stands for ``optimizer.lr``, if there is no other that it could be."""
    spare: dict[str, list[tuple[str, ...]]] = {}
    for key in nested.keys() - flat.keys():
        spare.setdefault(key[-1], []).append(key)
    for key in [key for key in flat if key not in nested]:
        longer = [other for other in spare.get(key[-1], []) if other[-len(key) :] == key]
        if len(longer) == 1 and longer[0] not in flat:
            flat[longer[0]] = flat.pop(key)


def _how(target: Tensor, bench: Tensor) -> str | None:
    """How they differ beyond rounding, if they do. None if that cannot be told."""
    ours = target.value()
    theirs = bench.value()
    if (difference := measure(ours, theirs)) is None:
        return None
    if difference.mismatch:
        return {
            "bits": "other bits; a checksum cannot tell whether that is only rounding",
            "non-finite": "NaN or infinity in other places",
        }.get(difference.mismatch, f"another {difference.mismatch}")
    within = difference.error <= limits.external(limits.drawn_as(ours, theirs))
    return "" if within else f"relative L2 error {difference.error:.1e}"


def _tensor(tensor: Tensor | None) -> str | None:
    if tensor is None:
        return None
    return tensor.value().describe() + f", norm {tensor.norm:.6g}" * (tensor.sketch is not None)

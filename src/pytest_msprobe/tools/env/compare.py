"""Compare two surveys, and order their differences by how likely each is to be the cause."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from itertools import zip_longest
from typing import NamedTuple

from pytest_msprobe.errors import first_few
from pytest_msprobe.judge import limits
from pytest_msprobe.judge.measure import measure_difference
from pytest_msprobe.tools.env.differences import EnvComparison, EnvDifference, kind_of_fact, kind_of_setting
from pytest_msprobe.tools.env.spelling import canonical_name, canonical_value
from pytest_msprobe.tools.env.survey import EnvSurvey, Fingerprint, GoldenFacts, Machine, RandomCall

# The variables that deterministic=True sets for the length of a check.
_DETERMINISM = (
    "CUBLAS_WORKSPACE_CONFIG", "HCCL_DETERMINISTIC", "LCCL_DETERMINISTIC", "CLOSE_MATMUL_K_SHIFT",
    "ATB_LLM_LCOC_ENABLE",
)  # fmt: skip
_UNKNOWN = re.compile(r"<computed>|\$\w")  # in a value that only running the script would give


class _Setting(NamedTuple):
    """A setting of a launch file, with its name as it was written there."""

    name: str
    value: str
    file: str


_SettingsByKey = dict[tuple[str, ...], _Setting]  # by canonical name


def compare(target: EnvSurvey, bench: EnvSurvey) -> EnvComparison:
    """Compare whatever both surveys have. The likeliest cause comes first among the differences."""
    comparer = _Comparer()
    comparer.launch(target.launch, bench.launch)
    if target.machine and bench.machine:
        comparer.facts(target.machine.facts, bench.machine.facts)
    pairs = [(name, name) for name in target.goldens if name in bench.goldens]
    if len(target.goldens) == len(bench.goldens) == 1:
        pairs = list(zip(target.goldens, bench.goldens, strict=True))
    for ours, theirs in pairs:
        comparer.goldens(target.goldens[ours], bench.goldens[theirs], ours)
    for side, (own, other) in enumerate([(target, bench), (bench, target)]):
        alone = [name for name in own.goldens if all(pair[side] != name for pair in pairs)]
        comparer.note_one_sided("the weights, inputs and random calls of", alone)
        if other.machine and not own.machine:
            for name in alone:
                comparer.golden_and_machine(own.goldens[name], other.machine, golden_is_target=not side)
    found = comparer.result
    found.differences = sorted(dict.fromkeys(found.differences), key=lambda difference: difference.order)
    found.notes = list(dict.fromkeys([*target.notes, *bench.notes, *found.notes]))
    return found


class _Comparer:
    """Compares two surveys part by part, and collects the differences and notes in ``result``."""

    def __init__(self) -> None:
        self.result = EnvComparison()
        self._add = self.result.differences.append

    def note_one_sided(self, what: str, names: Collection[str]) -> None:
        self._note_skipped(f"for want of a counterpart: {what}", names)

    def _note_skipped(self, why: str, names: Collection[str]) -> None:
        if names:
            self.result.notes.append(f"not compared, {why} {first_few(list(names))}")

    def facts(self, target: Mapping[str, str], bench: Mapping[str, str], source: str = "") -> None:
        """Compare facts such as versions and switches. Variables are compared by their meaning."""
        for name in {**target, **bench}:
            ours = target.get(name)
            theirs = bench.get(name)
            kind = kind_of_fact(name)
            self.result.compared += 1
            alike = name.isupper() and ours and theirs and canonical_value(ours) == canonical_value(theirs)
            if ours != theirs and not alike:
                self._add(EnvDifference(kind, name, ours, theirs, source=source))

    def golden_and_machine(self, golden: GoldenFacts, machine: Machine, *, golden_is_target: bool) -> None:
        """Compare the facts in a golden with those of a machine.

        A golden holds the switches as its test had set them, and a machine only their defaults. So a switch
        that differs is only noted.
        """
        recorded = {name: text for name, text in golden.facts.items() if name != "seed"}
        expected = {name for key, names in machine.in_goldens.items() if key in recorded for name in names}
        current = {name: text for name, text in machine.facts.items() if name in expected or name in recorded}
        for name, text in recorded.items():
            if text == current.get(name):
                continue
            if name in current:
                test_may_set = not name.isupper() and kind_of_fact(name) == "switch"
            else:
                test_may_set = name in _DETERMINISM and recorded.get("deterministic") == "True"
            if test_may_set:
                self.result.notes.append(
                    f"not compared, as a test may set it: {name} is {text} in the golden, and "
                    f"{current.get(name, 'not set')} in a new process"
                )
                current[name] = text
                self.result.compared -= 1
        if golden_is_target:
            self.facts(recorded, current)
        else:
            self.facts(current, recorded)

    def launch(self, target: Mapping[str, dict[str, str]], bench: Mapping[str, dict[str, str]]) -> None:
        """Compare launch files by name. The unpaired ones count as one file on each side."""
        for name in [name for name in target if name in bench]:
            self._compare_settings(_settings_by_key(target, [name]), _settings_by_key(bench, [name]))
        ours = [n for n in target if n not in bench]
        theirs = [n for n in bench if n not in target]
        if ours and theirs:
            self._compare_settings(_settings_by_key(target, ours), _settings_by_key(bench, theirs))
        else:
            self.note_one_sided("the settings of", ours + theirs)

    def _compare_settings(self, target: _SettingsByKey, bench: _SettingsByKey) -> None:
        """Compare settings by their canonical names and values."""
        _match_nesting(target, bench)
        _match_nesting(bench, target)
        unknown = []
        for key in {**target, **bench}:
            ours = target.get(key)
            theirs = bench.get(key)
            if not (ours and theirs and canonical_value(ours.value) == canonical_value(theirs.value)):
                name, _, file = ours or bench[key]
                our_value = ours.value if ours else None
                their_value = theirs.value if theirs else None
                self._add(EnvDifference(kind_of_setting(name), name, our_value, their_value, source=file))
            elif _UNKNOWN.search(ours.value):
                unknown.append(ours.name)
                continue
            self.result.compared += 1
        self._note_skipped("as only running the script would give their values:", unknown)

    def goldens(self, target: GoldenFacts, bench: GoldenFacts, source: str) -> None:
        self.facts(target.facts, bench.facts, source)
        self._compare_optimizers(target.optimizer, bench.optimizer, source)
        self._compare_tensors("weights", target.weights, bench.weights, source)
        self._compare_tensors("inputs", target.inputs, bench.inputs, source)
        self._compare_random_calls(target.draws, bench.draws, source)

    def _compare_optimizers(
        self, target: list[dict[str, str]], bench: list[dict[str, str]], source: str
    ) -> None:
        """Compare the optimizers' settings, up to the first step at which they differ."""
        if bool(target) != bool(bench):
            self.note_one_sided("the optimizer of", [source])
        ours = dict[str, str]()
        theirs = dict[str, str]()
        for step, (now, then) in enumerate(zip(target, bench, strict=False)):
            ours = ours | now
            theirs = theirs | then
            detail = ""
            if step:
                detail = f"after {step} equal {'step' if step == 1 else 'steps'}"
            # Only shared keys are compared, since another release or framework has other keys.
            names = [
                n for n in ours if n in theirs and canonical_value(ours[n]) != canonical_value(theirs[n])
            ]
            for name in names:
                self._add(EnvDifference("hyperparameter", name, ours[name], theirs[name], detail, source))
            if names:
                break
        self.result.compared += len(ours.keys() & theirs.keys())
        self.note_one_sided("the optimizer's", sorted(ours.keys() ^ theirs.keys()))

    def _compare_tensors(
        self, kind: str, target: dict[str, Fingerprint], bench: dict[str, Fingerprint], source: str
    ) -> None:
        """Compare weights or inputs, and report the first that differs.

        Tensors are paired by name, and the rest in their order, as after a renaming.
        """
        pairs: list[tuple[str | None, str | None]] = [(name, name) for name in target if name in bench]
        pairs += zip_longest([n for n in target if n not in bench], [n for n in bench if n not in target])
        found = []
        for name, other in pairs:
            ours = target.get(name or "")
            theirs = bench.get(other or "")
            detail = _describe_difference(ours, theirs) if ours and theirs else "only one side has it"
            if detail is None:
                self.result.notes.append(f"not compared, as only their shapes were stored: some {kind}")
                continue
            self.result.compared += 1
            if detail:
                found.append((name or other or "", _describe_tensor(ours), _describe_tensor(theirs), detail))
        if found:
            name, our_text, their_text, detail = found[0]
            if len(found) > 1:
                detail += f"; {len(found)} of {len(pairs)} {kind} differ"
            self._add(EnvDifference(kind, name, our_text, their_text, detail, source))

    def _compare_random_calls(self, target: list[RandomCall], bench: list[RandomCall], source: str) -> None:
        """Report the first random call that differs. All later ones differ because of it."""
        for number, (ours, theirs) in enumerate(zip_longest(target, bench), 1):
            self.result.compared += 1
            if not (ours and theirs):
                how = "is made on one side only"
            elif ours.call != theirs.call:
                how = "is another call"
            elif ours.generator != theirs.generator:
                how = "finds its generator in another state"
            else:
                continue
            our_call = ours.call if ours else None
            their_call = theirs.call if theirs else None
            detail = f"random call {number} {how}"
            self._add(
                EnvDifference("random calls", (ours or theirs).name, our_call, their_call, detail, source)
            )
            return


def _settings_by_key(files: Mapping[str, dict[str, str]], names: Iterable[str]) -> _SettingsByKey:
    """Merge the settings of the named files. One that is given different values keeps them all."""
    found: _SettingsByKey = {}
    for file in sorted(names):
        for name, value in files[file].items():
            key = canonical_name(name)
            earlier = found.setdefault(key, _Setting(name, value, file))
            if canonical_value(earlier.value) != canonical_value(value):
                found[key] = earlier._replace(value=f"{earlier.value} | {value}")
    return found


def _match_nesting(flat: _SettingsByKey, nested: _SettingsByKey) -> None:
    """Rename keys of ``flat`` such as ``lr`` to ``optimizer.lr``, if ``nested`` has just one such."""
    spare: dict[str, list[tuple[str, ...]]] = {}
    for key in nested.keys() - flat.keys():
        spare.setdefault(key[-1], []).append(key)
    for key in [key for key in flat if key not in nested]:
        longer = [other for other in spare.get(key[-1], []) if other[-len(key) :] == key]
        if len(longer) == 1 and longer[0] not in flat:
            flat[longer[0]] = flat.pop(key)


def _describe_difference(target: Fingerprint, bench: Fingerprint) -> str | None:
    """Say how two tensors differ: "" if only by rounding, and None if that is unknown."""
    ours = target.value()
    theirs = bench.value()
    if (difference := measure_difference(ours, theirs)) is None:
        return None
    if difference.mismatch:
        return {
            "bits": "other bits; a checksum cannot tell whether that is only rounding",
            "non-finite": "NaN or infinity in other places",
        }.get(difference.mismatch, f"another {difference.mismatch}")
    within = difference.error <= limits.for_inputs(limits.original_dtype(ours, theirs))
    return "" if within else f"relative L2 error {difference.error:.1e}"


def _describe_tensor(tensor: Fingerprint | None) -> str | None:
    if tensor is None:
        return None
    text = tensor.value().describe()
    if tensor.sketch is not None:
        text += f", norm {tensor.norm:.6g}"
    return text

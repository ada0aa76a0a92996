"""Choose, among the golden's ops that could be an op's partner, the one that took the same inputs."""

from pytest_msprobe.trace.records import Op
from pytest_msprobe.verdict import limits
from pytest_msprobe.verdict.align import Aligner
from pytest_msprobe.verdict.blame import CAUSE_OF
from pytest_msprobe.verdict.chain import Chains
from pytest_msprobe.verdict.ledger import Ledger, merge


class Partners:
    def __init__(self, ledger: Ledger, aligner: Aligner, chains: Chains, *, rewritten: bool) -> None:
        self._actual, self._golden = ledger.actual.trace, ledger.golden.trace
        self._ledger, self._aligner, self._chains = ledger, aligner, chains
        self._rewritten = rewritten  # its modules may be called on other pieces of the data

    def pick(self, op: Op) -> int | None:
        """The golden op that took the same inputs. An op with none is judged further downstream."""
        ledger, expected = self._ledger, self._aligner.expected(op)
        if op.kind != "op":
            return self._pick_record(op, expected)
        lost = {v for v in op.inputs.values() if (s := ledger.standing(v)).faulty or s.diverged}
        fallback = None
        for index in self._aligner.candidates(
            op, (ledger.partner[v] for v in op.inputs.values() if v in ledger.partner)
        ):
            golden = self._golden.ops[index]
            if golden.inputs.keys() != op.inputs.keys() or (lost and index != expected):
                continue
            changes, drift = ledger.changes(op, golden)
            if changes and not lost and not self._same_result(op, golden, drift):
                continue
            pairs = [(v, golden.inputs[slot]) for slot, v in op.inputs.items() if v not in lost]
            if index != expected:
                if all(self._chains.pairs(*pair) for pair in pairs):
                    return index
                continue
            differing = [pair for pair in pairs if not self._chains.pairs(*pair)]
            if not differing:
                return index
            if all(self.from_outside(*pair) for pair in differing):
                fallback = index
        return fallback

    def _pick_record(self, op: Op, expected: int | None) -> int | None:
        """By name, unless names have shifted, as they do when a layer moves or joins a container."""

        def agrees(index: int) -> bool:
            theirs = self._golden.ops[index].outputs
            return theirs.keys() == op.outputs.keys() and all(
                self._chains.pairs(value, theirs[slot]) for slot, value in op.outputs.items()
            )

        standings = [self._ledger.standing(value) for value in op.outputs.values()]
        if op.kind in ("output", "save") or any(s.faulty for s in standings):
            return expected
        if op.kind != "module":
            return next(filter(agrees, self._aligner.candidates(op, ())), expected)
        if expected is None or agrees(expected):
            return expected
        shapes = [
            [trace.values[value].shape for value in side.outputs.values()]
            for trace, side in ((self._actual, op), (self._golden, self._golden.ops[expected]))
        ]
        if self._rewritten and shapes[0] != shapes[1]:
            return None
        # A value that is right but in another place fails further on, if the change matters.
        moved = all(s.measured for s in standings) or self._golden.ops[expected].op != op.op
        return None if moved else expected

    def from_outside(self, ours: int, theirs: int) -> bool:
        origin = self._actual.values[ours].origin
        fresh = not self._ledger.standing(ours).measured and theirs not in self._ledger.measured_golden
        return fresh and origin in CAUSE_OF and origin == self._golden.values[theirs].origin

    def _same_result(self, op: Op, golden: Op, drift: float) -> bool:
        inherited = max(merge(map(self._ledger.standing, op.inputs.values())).error, drift)
        for slot, value in op.outputs.items():
            difference = (
                self._ledger.difference(value, golden.outputs[slot]) if slot in golden.outputs else None
            )
            if difference is None or difference.error > limits.gate(
                inherited, self._actual.values[value].dtype
            ):
                return False
        return True

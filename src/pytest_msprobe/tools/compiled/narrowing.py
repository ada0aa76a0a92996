"""Find the smallest piece of a graph that a stage still gets wrong."""

from __future__ import annotations

import re
import time
from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence

from msgspec.structs import replace

from pytest_msprobe.check.lifecycle import Setup
from pytest_msprobe.judge.rules import Rule
from pytest_msprobe.tools.compiled import stages
from pytest_msprobe.tools.compiled.graph import Node
from pytest_msprobe.tools.compiled.judge import Ties
from pytest_msprobe.tools.compiled.program import Program
from pytest_msprobe.tools.compiled.stage_runner import Attempt, Bench
from pytest_msprobe.tools.compiled.stages import Compiler, Run, Stage
from pytest_msprobe.tools.compiled.subgraph import Piece, is_separable
from pytest_msprobe.trace.dtypes import canonical, eps_of
from pytest_msprobe.trace.slots import is_gradient_slot

_FREE_AT_TIES = re.compile(r"sort|topk|kthvalue|median|^mode$|^(arg|cum)?(max|min)$|max_pool|svd|eig|qr")


def coarsest(nodes: Sequence[Node]) -> float:
    return max((eps_of(canonical(t.dtype)) for node in nodes for t in node.tensors.values()), default=0.0)


def ties_in(nodes: Sequence[Node], eps: float) -> Ties:
    sizes = (max((t.numel() for t in node.tensors.values()), default=1) for node in nodes)
    return Ties.of([(node.op, size) for node, size in zip(nodes, sizes, strict=True)], eps)


class Narrowing:
    def __init__(
        self, graphs: list[list[Node]], whole: Program, compiler: Compiler, stage: Stage, setup: Setup
    ):
        self._graphs = [[node for node in nodes if is_separable(node)] for nodes in graphs]
        self._whole = whole
        self._compiler = compiler
        self._stage = stage
        self._setup = setup
        self._tried: dict[tuple[Node, ...], Attempt] = {}
        self.screened: list[Attempt] = []

    def rule(self, node: Node, phase: str, dtype: str) -> Rule | None:
        return self._setup.rules.for_op(replace(node.op, phase=phase), dtype)

    def is_ruled(self, node: Node) -> bool:
        dtypes = [canonical(tensor.dtype) for tensor in node.tensors.values()]
        return any(self.rule(node, phase, dtype) for phase in ("forward", "backward") for dtype in dtypes)

    def _attempt(self, nodes: Sequence[Node], *, apart: bool) -> Attempt:
        """A piece that does not run in eager mode proves nothing."""
        try:
            piece = Piece(nodes, self._setup.context.root, apart=apart)
            program = piece.program(self._whole)
            with stages.uncompiled():
                eager = program.instance().run()
        except Exception:
            return Attempt(Run())

        def rule_of(slot: str, dtype: str) -> Rule | None:
            return self.rule(piece.owner(slot), "backward" if is_gradient_slot(slot) else "forward", dtype)

        bench = Bench(program, eager, coarsest(nodes), apart=apart)
        ties = None if apart else ties_in(nodes, bench.eps)
        attempt = bench.judge(self._compiler.run(self._stage, program.instance()), ties, rule_of)
        attempt.piece = piece
        for slot in attempt.wrong if apart else ():
            if _chose_among_equals(piece.owner(slot), slot, attempt):
                del attempt.judged[slot]
        return attempt

    def _try(self, nodes: Sequence[Node]) -> Attempt:
        if (key := tuple(nodes)) not in self._tried:
            self._tried[key] = self._attempt(nodes, apart=len(nodes) == 1)
        return self._tried[key]

    def one_call(self) -> Attempt | None:
        """One compilation tries every kind of call, each on eager mode's inputs."""
        calls = [node for nodes in self._graphs for node in nodes if not node.view]
        kinds: dict[Hashable, list[Node]] = {}
        for node in calls:
            kinds.setdefault(node.signature, []).append(node)
        chosen = {node for alike in kinds.values() for node in _samples(alike)}
        return self._screen([node for node in calls if node in chosen]) if calls else None

    def _screen(self, order: list[Node]) -> Attempt | None:
        together = self._attempt(order, apart=True)
        if together.piece is None or together.run.error is not None:  # one call must not shield the rest
            half = len(order) // 2
            return (self._screen(order[:half]) or self._screen(order[half:])) if half else None
        self.screened.append(together)
        owner = together.piece.owner
        wrong = sorted(together.wrong, key=lambda slot: (is_gradient_slot(slot), order.index(owner(slot))))
        alone = (self._try([node]) for node in dict.fromkeys(map(owner, wrong)))
        return next((attempt for attempt in alone if attempt.wrong), None)

    def between_ties(self) -> Attempt | None:
        """With eager mode's choices as inputs, the rest of the graph has no ties to blame."""
        return self.stretch(None, lambda node: ties_in([node], 0.0) == Ties())

    def stretch(self, error: Exception | None, keep: Callable[[Node], bool] = bool) -> Attempt | None:
        """For what takes several calls. With an ``error``, it is one of that type that counts."""

        def fails(nodes: Sequence[Node]) -> bool:
            attempt = self._try(nodes) if nodes else Attempt(Run())
            return bool(attempt.wrong) if error is None else type(attempt.run.error) is type(error)

        for nodes in self._graphs:
            kept = [node for node in filter(keep, nodes) if error is not None or not self.is_ruled(node)]
            if fails(kept):
                return self._try(self._shortest(kept, fails))
        return None

    def _shortest(self, nodes: list[Node], fails: Callable[[Sequence[Node]], bool]) -> list[Node]:
        """Its end, then its start, and then the calls between for as long as there is time."""
        end = bisect_left(range(len(nodes)), True, 1, key=lambda count: fails(nodes[:count]))
        nodes = nodes[:end]
        length = 1
        while length < len(nodes) and not fails(nodes[-length:]):  # most are short, and those compile quickly
            length *= 2
        low = length // 2 + 1
        high = min(length, len(nodes))
        nodes = nodes[
            -bisect_left(range(high), True, min(low, high), key=lambda count: fails(nodes[-count:])) :
        ]
        deadline = time.monotonic() + self._setup.context.shrink_seconds
        for node in nodes[1:-1]:
            if time.monotonic() < deadline and fails(
                fewer := [other for other in nodes if other is not node]
            ):
                nodes = fewer
        return nodes


def _samples(alike: list[Node]) -> list[Node]:
    """The first, and the one with the largest inputs if those are of another order."""
    largest = max(alike, key=lambda node: node.magnitude) if len(alike) > 1 else alike[0]
    return [alike[0], largest] if largest.magnitude > 4 * alike[0].magnitude else alike[:1]


def _chose_among_equals(node: Node, slot: str, attempt: Attempt) -> bool:
    """Which of several equal elements wins, and gets the gradient, is each kernel's own choice."""
    if not _FREE_AT_TIES.search(node.op.op) or not node.sources:
        return False
    first = next(iter(node.sources[0].tensors.values()))
    free = is_gradient_slot(slot) or not eps_of(attempt.judged[slot].value.dtype) or "max" not in node.op.op
    return free and (first.unique().numel() < first.numel() or bool(re.search("svd|eig|qr", node.op.op)))

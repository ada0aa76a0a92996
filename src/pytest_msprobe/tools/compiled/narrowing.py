"""Find the smallest subgraph that a stage still gets wrong."""

from __future__ import annotations

import re
import time
from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence

from msgspec import structs

from pytest_msprobe.check.setup import Setup
from pytest_msprobe.judge.rules import Rule
from pytest_msprobe.tools.compiled import stages
from pytest_msprobe.tools.compiled.graph import GraphNode
from pytest_msprobe.tools.compiled.judge import TieAllowance
from pytest_msprobe.tools.compiled.program import Program
from pytest_msprobe.tools.compiled.stage_runner import EagerReference, JudgedRun
from pytest_msprobe.tools.compiled.stages import CompiledRun, Compiler, Stage
from pytest_msprobe.tools.compiled.subgraph import Subgraph, is_separable
from pytest_msprobe.trace.dtypes import canonical_dtype, eps_of
from pytest_msprobe.trace.slots import is_gradient_slot

_FREE_AT_TIES = re.compile(r"sort|topk|kthvalue|median|^mode$|^(arg|cum)?(max|min)$|max_pool|svd|eig|qr")


def coarsest_eps(nodes: Sequence[GraphNode]) -> float:
    """Return the machine epsilon of the least precise dtype that these calls produce."""
    return max(
        (eps_of(canonical_dtype(t.dtype)) for node in nodes for t in node.tensors.values()), default=0.0
    )


def ties_in(nodes: Sequence[GraphNode], eps: float) -> TieAllowance:
    """Describe the calls among these whose result can jump when two numbers are nearly equal."""
    sizes = (max((t.numel() for t in node.tensors.values()), default=1) for node in nodes)
    return TieAllowance.of([(node.op, size) for node, size in zip(nodes, sizes, strict=True)], eps)


class SubgraphSearch:
    """Compiles parts of a model's graphs with one stage, to find the calls that are at fault."""

    def __init__(
        self, graphs: list[list[GraphNode]], whole: Program, compiler: Compiler, stage: Stage, setup: Setup
    ):
        self._graphs = [[node for node in nodes if is_separable(node)] for nodes in graphs]
        self._whole = whole
        self._compiler = compiler
        self._stage = stage
        self._setup = setup
        self._tried: dict[tuple[GraphNode, ...], JudgedRun] = {}
        self.screened: list[JudgedRun] = []  # the runs that tried many calls at once, for the report's rows

    def rule(self, node: GraphNode, phase: str, dtype: str) -> Rule | None:
        """Return the user's tolerance rule for this call, if one applies."""
        return self._setup.rules.for_op(structs.replace(node.op, phase=phase), dtype)

    def has_rule(self, node: GraphNode) -> bool:
        """Whether a tolerance rule applies to the call, in either phase and for any of its results."""
        dtypes = [canonical_dtype(tensor.dtype) for tensor in node.tensors.values()]
        return any(self.rule(node, phase, dtype) for phase in ("forward", "backward") for dtype in dtypes)

    def _compile_and_judge(self, nodes: Sequence[GraphNode], *, independent: bool) -> JudgedRun:
        """Compile these calls as a subgraph, and judge it against eager mode.

        One that does not run in eager mode proves nothing, and gives an empty run that has not failed.
        """
        try:
            subgraph = Subgraph(nodes, self._setup.context.root, independent=independent)
            program = subgraph.program(self._whole)
            with stages.force_eager_mode():
                eager = program.instance().run()
        except Exception:
            return JudgedRun(CompiledRun())

        def rule_of(slot: str, dtype: str) -> Rule | None:
            return self.rule(subgraph.owner(slot), "backward" if is_gradient_slot(slot) else "forward", dtype)

        reference = EagerReference(program, eager, coarsest_eps(nodes), independent=independent)
        ties = None if independent else ties_in(nodes, reference.eps)
        judged_run = reference.judge(self._compiler.run(self._stage, program.instance()), ties, rule_of)
        judged_run.subgraph = subgraph
        if independent:
            for slot in judged_run.wrong:
                if _chose_among_equals(subgraph.owner(slot), slot, judged_run):
                    del judged_run.judged[slot]
        return judged_run

    def _run_cached(self, nodes: Sequence[GraphNode]) -> JudgedRun:
        key = tuple(nodes)
        if key not in self._tried:
            self._tried[key] = self._compile_and_judge(nodes, independent=len(nodes) == 1)
        return self._tried[key]

    def failing_call(self) -> JudgedRun | None:
        """Find a single call that is wrong by itself.

        One compilation tries every kind of call, each on eager mode's inputs.
        """
        calls = [node for nodes in self._graphs for node in nodes if not node.view]
        kinds: dict[Hashable, list[GraphNode]] = {}
        for node in calls:
            kinds.setdefault(node.signature, []).append(node)
        chosen = {node for alike in kinds.values() for node in _pick_first_and_largest(alike)}
        return self._find_call_failing_alone([node for node in calls if node in chosen]) if calls else None

    def _find_call_failing_alone(self, order: list[GraphNode]) -> JudgedRun | None:
        """Try the calls together, and return the first wrong one that also fails alone.

        If they cannot run together, each half is tried.
        """
        together = self._compile_and_judge(order, independent=True)
        if together.subgraph is None or together.run.error is not None:  # one call must not shield the rest
            half = len(order) // 2
            if not half:
                return None
            return self._find_call_failing_alone(order[:half]) or self._find_call_failing_alone(order[half:])
        self.screened.append(together)
        owner = together.subgraph.owner
        wrong = sorted(together.wrong, key=lambda slot: (is_gradient_slot(slot), order.index(owner(slot))))
        alone = (self._run_cached([node]) for node in dict.fromkeys(map(owner, wrong)))
        return next((judged_run for judged_run in alone if judged_run.wrong), None)

    def failing_sequence_without_ties(self) -> JudgedRun | None:
        """Search the graphs without the calls that can flip at a near tie.

        Eager mode's choices then go in as inputs, so that no error can be put down to a tie.
        """
        return self.failing_sequence(None, lambda node: ties_in([node], 0.0) == TieAllowance())

    def failing_sequence(
        self, error: Exception | None, keep: Callable[[GraphNode], bool] = bool
    ) -> JudgedRun | None:
        """Find a short sequence of calls that fails together, among those that ``keep`` admits.

        With an ``error``, to fail means to raise one of the same type. Otherwise it means a wrong result.
        """

        def fails(nodes: Sequence[GraphNode]) -> bool:
            judged_run = self._run_cached(nodes) if nodes else JudgedRun(CompiledRun())
            return bool(judged_run.wrong) if error is None else type(judged_run.run.error) is type(error)

        for nodes in self._graphs:
            kept = [node for node in filter(keep, nodes) if error is not None or not self.has_rule(node)]
            if fails(kept):
                return self._run_cached(self._shrink_failing_sequence(kept, fails))
        return None

    def _shrink_failing_sequence(
        self, nodes: list[GraphNode], fails: Callable[[Sequence[GraphNode]], bool]
    ) -> list[GraphNode]:
        """Shrink a failing sequence: cut its end, then its start, then calls between while there is time."""
        end = bisect_left(range(len(nodes)), True, 1, key=lambda count: fails(nodes[:count]))
        nodes = nodes[:end]
        length = 1
        while length < len(nodes) and not fails(nodes[-length:]):  # most are short, and those compile quickly
            length *= 2
        high = min(length, len(nodes))
        low = min(length // 2 + 1, high)
        length = bisect_left(range(high), True, low, key=lambda count: fails(nodes[-count:]))
        nodes = nodes[-length:]
        deadline = time.monotonic() + self._setup.context.shrink_seconds
        for node in nodes[1:-1]:
            fewer = [other for other in nodes if other is not node]
            if time.monotonic() < deadline and fails(fewer):
                nodes = fewer
        return nodes


def _pick_first_and_largest(alike: list[GraphNode]) -> list[GraphNode]:
    """Choose from like calls the first, and the one with the largest inputs if those are far larger."""
    largest = max(alike, key=lambda node: node.magnitude) if len(alike) > 1 else alike[0]
    return [alike[0], largest] if largest.magnitude > 4 * alike[0].magnitude else alike[:1]


def _chose_among_equals(node: GraphNode, slot: str, judged_run: JudgedRun) -> bool:
    """Whether a difference may come from a choice that is each kernel's own.

    Such choices are which of several equal elements wins and gets the gradient, and a factorisation's
    signs.
    """
    if not _FREE_AT_TIES.search(node.op.op) or not node.sources:
        return False
    first = next(iter(node.sources[0].tensors.values()))
    free = (
        is_gradient_slot(slot) or not eps_of(judged_run.judged[slot].value.dtype) or "max" not in node.op.op
    )
    return free and (first.unique().numel() < first.numel() or bool(re.search("svd|eig|qr", node.op.op)))

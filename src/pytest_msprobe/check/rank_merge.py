"""Merge the reports of all ranks into one verdict, which every rank then gives."""

from __future__ import annotations

import dataclasses
import math
import shutil
from collections.abc import Callable, Mapping
from typing import TypeVar

import msgspec

from pytest_msprobe.check.rank_group import Replies, Team
from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.judge.run import collectives
from pytest_msprobe.report import terminal
from pytest_msprobe.report.model import RankResult, Report, Repro
from pytest_msprobe.trace.builder import Builder
from pytest_msprobe.trace.options import Options
from pytest_msprobe.trace.shards import ShardSummary

T = TypeVar("T")
# Judges the shards of all ranks, given by rank, against the golden of a single process.
ShardedJudge = Callable[[Mapping[int, list[ShardSummary]]], Report]


class _FirstRoundMessage(msgspec.Struct):
    """What the other ranks need to know of one rank's run, to tell their own faults from inherited ones."""

    account: collectives.RankSummary
    pieces: list[ShardSummary] | None  # its shards, if the golden is that of a single process
    communicated: bool


class RankMerger:
    """Merges the reports of one check across the ranks. Ranks that are not watched only listen.

    It takes two rounds. In the first the ranks exchange summaries of their runs, from which each works out
    which of its faults are its own. In the second they exchange their results.
    """

    def __init__(self, team: Team, topic: str, options: Options) -> None:
        self._team = team
        self._options = options
        self._first_round = f"{topic}/1"
        self._second_round = f"{topic}/2"
        if options.ranks and options.ranks.last >= team.size:
            raise MsprobeError(
                f"ranks='{options.ranks}' goes beyond the last rank, which is {team.size - 1}."
            )
        self._watched_ranks = [r for r in range(team.size) if not options.ranks or r in options.ranks]
        self.watched = team.rank in self._watched_ranks

    def abandon(self, error: BaseException) -> str:
        """Tell the others that this rank has no verdict. Return what became of those that have none too."""
        replies = self._team.exchange(
            self._first_round, error=describe_failure(error), among=self._watched_ranks
        )
        replies.absent.pop(self._team.rank, None)
        return replies.absences()

    def merge(
        self, report: Report, builder: Builder | None = None, sharded_judge: ShardedJudge | None = None
    ) -> Report:
        """Return this rank's report with the results of all ranks in it.

        ``builder`` is left out by a check that records no ops. ``sharded_judge`` is given if the golden is
        that of a single process.
        """
        team = self._team
        own = _build_first_round_message(report, Builder(self._options) if builder is None else builder)
        first = team.exchange(self._first_round, msgspec.msgpack.encode(own), among=self._watched_ranks)
        summaries = _decode_replies(first, _FirstRoundMessage)
        senders = list(summaries)
        inherited_from = math.inf
        report = dataclasses.replace(report, rank=team.rank, size=team.size)
        if any(summary.pieces is not None and summary.communicated for summary in summaries.values()):
            _require_all_ranks(first)
            _discard_repro(report)
            senders = senders[:1]  # Every rank judges the same shards, so one result is enough.
            if sharded_judge and self.watched:
                report = self._judge_shards(sharded_judge, summaries)
        elif self.watched and report.golden:
            accounts = {rank: summary.account for rank, summary in summaries.items()}
            inherited_from = attribute_faults(report, team.rank, accounts)

        result = msgspec.msgpack.encode(result_of(report, team.rank, inherited_from))
        second = team.exchange(self._second_round, result, among=senders)
        second.absent |= first.absent
        report.rank_results = sorted(_decode_replies(second, RankResult).values(), key=RankResult.order)
        if report.culprit is None:
            _require_all_ranks(second)
        report.recorded = any(result.recorded for result in report.rank_results)
        report.absences = second.absences()
        return report

    def _judge_shards(self, judge: ShardedJudge, summaries: Mapping[int, _FirstRoundMessage]) -> Report:
        """Judge all ranks' shards. If that raises, the ranks that wait for a result are told so."""
        try:
            return judge({rank: summary.pieces or [] for rank, summary in summaries.items()})
        except MsprobeError as error:
            self._team.exchange(self._second_round, error=describe_failure(error), among=())
            raise


def _build_first_round_message(report: Report, builder: Builder) -> _FirstRoundMessage:
    verdict = report.verdict
    first_fault = verdict.findings[0].position if verdict.findings else None
    shares = verdict.shares or collectives.exact_contributions(builder.trace)
    account = collectives.RankSummary(first_fault, builder.crossings, shares)
    return _FirstRoundMessage(account, builder.pieces, builder.communicates)


def describe_failure(error: BaseException) -> str:
    """Describe an exception in one short line, which completes the sentence "rank 1 ..."."""
    text = f"raised {type(error).__name__}"
    if first_line := str(error).strip().partition("\n")[0][:200]:
        text += f": {first_line}"
    return terminal.escape_control_chars(text)


def _decode_replies(replies: Replies, kind: type[T]) -> dict[int, T]:
    return {rank: msgspec.msgpack.decode(data, type=kind) for rank, data in sorted(replies.data.items())}


def _require_all_ranks(replies: Replies) -> None:
    if replies.absent:
        raise MsprobeError(f"The check has no verdict: {replies.absences()}.")


def attribute_faults(report: Report, rank: int, accounts: Mapping[int, collectives.RankSummary]) -> float:
    """Revise a rank's findings in the light of the other ranks' faults.

    Return the position in its trace from which another rank's fault may have reached it.
    """
    findings = report.verdict.findings
    first = findings[0] if findings else None
    inherited_from = collectives.judge_collectives(report.verdict, rank, accounts)
    report.word_findings()  # Faults of collectives may have been added.
    if findings and findings[0] is not first:
        _discard_repro(report)
    return inherited_from


def _discard_repro(report: Report) -> None:
    """Delete the repro of a finding that has turned out to depend on other ranks."""
    if report.repro is not None:
        shutil.rmtree(report.repro, ignore_errors=True)
    report.repro_or_reason = "it takes several ranks"


def result_of(report: Report, rank: int, inherited_from: float) -> RankResult:
    """Return a rank's result for the other ranks, and drop the findings that it has only inherited."""
    result = RankResult(rank, report.compared, [*report.notes], recorded=report.recorded)
    if findings := report.verdict.findings:
        first = findings[0]
        result.position = first.position
        result.follows = first.position >= inherited_from
        # Once another rank's fault has arrived, only a kernel's own error is a separate fault.
        findings[:] = [
            finding
            for finding in findings
            if finding is first or finding.position < inherited_from or finding.cause == "kernel"
        ]
        result.faults = report.faults()
        result.text = terminal.render(report)
        result.ways_to_accept = terminal.ways_to_accept(report)
        if isinstance(repro := report.repro_or_reason, Repro):
            result.repro = str(repro.folder), repro.shown, repro.command
    elif report.unverified:
        result.unverified = report.unverified
        result.text = terminal.render(report)
    return result

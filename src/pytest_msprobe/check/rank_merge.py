"""One verdict from the runs of all ranks."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

import msgspec

from pytest_msprobe.check.rank_group import Meeting, Team
from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.judge.run import collectives
from pytest_msprobe.report import terminal
from pytest_msprobe.report.model import Report, Word
from pytest_msprobe.trace.builder import Builder
from pytest_msprobe.trace.options import Options
from pytest_msprobe.trace.shards import Piece

T = TypeVar("T")
WholeReport = Callable[[Mapping[int, list[Piece]]], Report]


class _Statement(msgspec.Struct):
    account: collectives.Account
    pieces: list[Piece] | None
    communicated: bool


class Together:
    """One check, on every rank that it watches. The others only listen."""

    def __init__(self, team: Team, topic: str, options: Options) -> None:
        self.team = team
        self._topic = topic
        if options.ranks and options.ranks.last >= team.size:
            raise MsprobeError(
                f"ranks='{options.ranks}' goes beyond the last rank, which is {team.size - 1}."
            )
        self._among = [rank for rank in range(team.size) if not options.ranks or rank in options.ranks]
        self.watched = team.rank in self._among

    def abandon(self, error: BaseException) -> str:
        """Tell the others that this rank has no verdict. Returns what became of them."""
        meeting = self.team.meet(f"{self._topic}/1", error=failure(error), among=self._among)
        meeting.absent.pop(self.team.rank, None)
        return meeting.absences()

    def conclude(self, report: Report, builder: Builder, whole: WholeReport | None) -> Report:
        """``whole`` is given if the golden is that of a single process."""
        verdict = report.verdict
        rank = self.team.rank
        first = verdict.findings[0].position if verdict.findings else None
        shares = verdict.shares or collectives.untouched_shares(builder.trace)
        account = collectives.Account(first, builder.crossings, shares)
        own = _Statement(account, builder.pieces, builder.communicates)
        meeting = self.team.meet(f"{self._topic}/1", msgspec.msgpack.encode(own), among=self._among)
        statements = _decoded(meeting, _Statement)
        reached = float("inf")
        speakers = list(statements)
        report = replace(report, rank=rank, size=self.team.size)
        if any(s.pieces is not None and s.communicated for s in statements.values()):
            _require_all(meeting)
            _forget_repro(report)
            speakers = speakers[:1]  # they would all say the same
            if whole and self.watched:
                try:
                    report = whole({rank: statement.pieces or [] for rank, statement in statements.items()})
                except MsprobeError as error:
                    self.team.meet(f"{self._topic}/2", error=failure(error), among=())
                    raise
        elif self.watched and report.golden:
            reached = settle(report, rank, {rank: s.account for rank, s in statements.items()})
        word = msgspec.msgpack.encode(word_of(report, rank, reached))
        second = self.team.meet(f"{self._topic}/2", word, among=speakers)
        second.absent |= meeting.absent
        report.words = sorted(_decoded(second, Word).values(), key=Word.order)
        if report.culprit is None:
            _require_all(second)
        report.recorded = any(word.recorded for word in report.words)
        report.absences = second.absences()
        return report


def failure(error: BaseException) -> str:
    first = str(error).strip().partition("\n")[0][:200]
    return terminal.printable(f"raised {type(error).__name__}{': ' * bool(first)}{first}")


def _decoded(meeting: Meeting, kind: type[T]) -> dict[int, T]:
    return {rank: msgspec.msgpack.decode(data, type=kind) for rank, data in sorted(meeting.said.items())}


def _require_all(meeting: Meeting) -> None:
    if meeting.absent:
        raise MsprobeError(f"The check has no verdict: {meeting.absences()}.")


def settle(report: Report, rank: int, accounts: Mapping[int, collectives.Account]) -> float:
    findings = report.verdict.findings
    first = findings[0] if findings else None
    reached = collectives.settle(report.verdict, rank, accounts)
    if findings and findings[0] is not first:
        _forget_repro(report)
    return reached


def _forget_repro(report: Report) -> None:
    if report.repro is not None:
        shutil.rmtree(report.repro, ignore_errors=True)
    report.reproduction = "it takes several ranks"


def word_of(report: Report, rank: int, reached: float) -> Word:
    word = Word(rank, report.compared, [*report.notes], recorded=report.recorded)
    if findings := report.verdict.findings:
        word.position, word.follows = findings[0].position, findings[0].position >= reached
        # Once another rank's fault has arrived, only a kernel's own error is news.
        kept = [f for f in findings if f is findings[0] or f.position < reached or f.cause == "kernel"]
        findings[:] = kept
        word.faults = report.faults()
        word.text = terminal.render(report)
        if not isinstance(repro := report.reproduction, str):
            word.repro = str(repro.folder), repro.shown, repro.command
    elif report.unverified:
        word.unverified = report.unverified
        word.text = terminal.render(report)
    return word

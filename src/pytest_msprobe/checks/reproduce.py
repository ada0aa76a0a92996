"""Write and try the repro of the first fault, while its tensors are still at hand."""

from __future__ import annotations

import shutil
from typing import cast

from pytest_msprobe.checks.context import Context
from pytest_msprobe.frameworks.protocol import Call, Framework
from pytest_msprobe.report.model import Repro
from pytest_msprobe.repro.case import NoRepro
from pytest_msprobe.repro.write import try_repro, write_repro
from pytest_msprobe.trace.records import Trace
from pytest_msprobe.verdict.result import Finding


class Reproducer:
    def __init__(self, framework: Framework, context: Context, golden: Trace) -> None:
        self._framework, self._context, self._golden = framework, context, golden
        self._seen = 0
        self._subject: Finding | None = None
        self._problem = ""

    def follow(self, findings: list[Finding]) -> None:
        """Call after every op. Findings let go of their tensors here."""
        if len(findings) == self._seen:
            return
        self._seen = len(findings)
        first = min(findings, key=lambda finding: finding.position)
        if first is not self._subject:
            self._subject, self._problem = first, self._write(first)
        for finding in findings:
            finding.witness = finding.evidence = None

    def outcome(self, findings: list[Finding]) -> Repro | str:
        """The repro, or else the reason that there is none."""
        context = self._context
        if not findings or self._problem:
            return self._problem
        return Repro(context.repro, context.show(context.repro), context.command(context.repro))

    def _write(self, finding: Finding) -> str:
        """Why there is no repro, or nothing if there is one."""
        if finding.cause not in ("kernel", "non-finite"):
            return "no kernel is at fault"
        if finding.witness is None:
            return "this call cannot be run on its own"
        folder, call = self._context.repro, cast(Call, finding.witness)
        try:
            elements = self._golden.elements(finding.golden) if finding.golden else None
            file = write_repro(folder, finding, call.case(finding.slot, self._context.root), elements)
            if self._framework.aside(lambda: try_repro(file)):
                return ""
            problem = "the op passes when it is run on its own, so the fault depends on what is around it"
        except NoRepro as error:
            return str(error)
        except OSError as error:
            problem = f"cannot write it ({error.strerror}); choose another folder with --msprobe-out"
        except Exception as error:
            problem = f"running the op on its own raised {type(error).__name__}"
        shutil.rmtree(folder, ignore_errors=True)
        return problem

"""Record a block and judge another against it, within this process."""

import dataclasses

import torch

from pytest_msprobe import MsprobeError, NumericalMismatch, record
from pytest_msprobe.frameworks.protocol import Baseline
from pytest_msprobe.tools.compiled.follow_up import follow_up
from pytest_msprobe.tools.debugger.recording import setup_for
from pytest_msprobe.tools.golden import check as golden
from pytest_msprobe.trace.options import Options


def judged(folder, recorded, checked, model=None, **options):
    """The report of running `checked` against a golden of `recorded`."""
    path = folder / "run.msprobe"
    with record(path, model, **options):
        recorded()
    return against(path, checked, model, **options)


def against(path, checked, model=None, **options):
    setup = dataclasses.replace(setup_for(Options.parse(options), None), follow_up=follow_up)
    return report_of(golden.make_judging_check(model, setup, path, Baseline(), strict=False), checked)


def report_of(check, block):
    try:
        with check:
            block()
    except NumericalMismatch as mismatch:
        return mismatch.report
    except MsprobeError as error:
        if "has no verdict" not in str(error):
            raise
    return check.report


def faults(report):
    return [(fault["name"], fault["cause"]) for fault in report.faults()]


def op_names(report):
    rows = [row for row in report.to_dict()["ops"] if row["kind"] == "op"]
    return list(dict.fromkeys(row["name"] for row in rows))


def through_an_address():
    """The program of fixtures/raw_pointer.msprobe, which the release with format 4 has recorded."""
    x = torch.arange(256.0).div(64)
    out = torch.empty_like(x)
    out.numpy()[:] = x.numpy() * 2
    x.numpy()[:] += 1
    return out.sum(), x.square()

"""Run the command on stored runs: the real dumps in fixtures/dumps, and edited copies of them."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from pytest_msprobe.cli import main
from tests.support.project import ROOT

DUMPS = ROOT / "fixtures/dumps"
RELEASES = ("8.2.1", "26.2.0")
GELU = "Functional.gelu.0.forward"
FIGURES = ("Max", "Min", "Mean", "Norm")


@dataclass
class Done:
    code: int
    out: str
    err: str


class Command:
    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *arguments, code):
        self._capsys.readouterr()
        done = Done(main(list(map(str, arguments))), *self._capsys.readouterr())
        assert done.code == code, done.out + done.err
        assert "Traceback" not in done.err
        return done

    def report(self, *arguments, code):
        def strict(token):
            raise AssertionError(f"{token} is not JSON")

        return json.loads(self(*arguments, "--json", code=code).out, parse_constant=strict)

    def agrees(self, target, bench, *options):
        report = self.report("compare", target, bench, *options, code=0)
        assert report["passed"]
        assert report["compared"] > 0
        return report

    def blames(self, target, bench, *options, **expected):
        report = self.report("compare", target, bench, *options, code=1)
        assert {key: report["culprit"][key] for key in expected} == expected
        return report

    def refuses(self, *arguments, saying):
        done = self(*arguments, code=2)
        for words in [saying] if isinstance(saying, str) else saying:
            assert words in done.err
        return done


def sample(name, release="26.2.0"):
    return DUMPS / release / name


def copied(name, to, release="26.2.0"):
    return Path(shutil.copytree(sample(name, release), to))


def file_of(root, name="dump.json"):
    [file] = Path(root).rglob(name)
    return file


def edit(file, change):
    """`change` takes the entries, and changes them or returns others."""
    document = json.loads(file.read_text())
    document["data"] = change(document["data"]) or document["data"]
    file.write_text(json.dumps(document, indent=1))


def edited(name, to, change, release="26.2.0"):
    edit(file_of(root := copied(name, to, release)), change)
    return root


def scale(tensor, factor):
    tensor.update({key: tensor[key] * factor for key in FIGURES})


def renamed(*pairs):
    def new(name):
        for old, other in zip(pairs[::2], pairs[1::2], strict=True):
            name = name.replace(old, other)
        return name

    return lambda data: {new(name): entry for name, entry in data.items()}

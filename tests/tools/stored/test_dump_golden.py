"""A msprobe dump as the golden of a test."""

import json

import pytest

from fixtures.faults import aten
from fixtures.small import scaled
from tests.support.stored import RELEASES, copied, file_of, sample

TEST = """
from fixtures.small import net_step

def test(msprobe):
    net, step = net_step()
    with when_changed({fault}), msprobe.golden(net, dump={dump!r}, {options}):
        {body}
"""


def write(project, dump, fault="scaled(aten.gelu.default)", options="", body="step()"):
    return project.write(TEST.format(dump=str(dump), fault=fault, options=options, body=body))


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("name", ["statistics-mix", "tensor-L1"])
def test_it_passes_and_blames(project, name, release):
    copied(f"{name}/bench", project.path / "dump", release)
    assert write(project, "dump").passes()["compared"] > 15
    report = project.check(changed=True)
    assert (report["culprit"]["name"], report["culprit"]["cause"], report["golden"]) == (
        "gelu",
        "kernel",
        "dump",
    )
    assert report["culprit"]["location"].startswith("fixtures/small.py")
    assert "--msprobe-golden" not in report["text"]
    project.reproduces(report, scaled(aten.gelu.default))


def test_a_dump_whose_keys_were_sorted(project):
    for file in copied("statistics-mix/bench", project.path / "dump").rglob("*.json"):
        file.write_text(json.dumps(json.loads(file.read_text()), sort_keys=True))
    assert write(project, "dump").check(changed=True)["culprit"]["name"] == "gelu"


def test_backward(project):
    write(project, sample("statistics-mix/bench"), "scaled(aten.gelu_backward.default)")
    report = project.check(changed=True)
    assert (report["culprit"]["op"], report["culprit"]["phase"]) == ("gelu", "backward")
    project.reproduces(report, scaled(aten.gelu_backward.default))


def test_a_weights_gradient_against_a_dump_without_modules(project):
    fault = "plant(aten.mm.default, lambda sound, a, b: sound(a, b) * (1.01 if a.shape[1] == 3 else 1))"
    culprit = write(project, sample("tensor-L1/bench"), fault).check(changed=True)["culprit"]
    assert (culprit["name"], culprit["tensor"]) == ("fc2/linear.backward", "grad.1")


def test_checksums_are_those_of_msprobe(project):
    import torch

    from pytest_msprobe.tools.stored.dump_judge.measure import crc

    x = torch.load(
        file_of(sample("tensor-L1/bench"), "Functional.linear.0.forward.input.0.pt"), weights_only=True
    )
    assert f'"md5": "{crc(x.numpy().ravel(), "float32")}"' in file_of(sample("md5-L1/bench")).read_text()
    assert "checksum" in write(project, sample("md5-L1/target")).check()["text"]


def test_a_fault_in_the_dump_gets_no_repro(project):
    report = write(project, sample("tensor-L1/target")).check()
    assert (report["culprit"]["op"], report["repro"]) == ("gelu", None)
    assert "the fault may be in the dump" in report["text"]
    assert report["culprit"]["error_map"]["shape"] == [3, 6]


def test_recording_leaves_it_alone(project):
    write(project, sample("statistics-mix/bench")).record()
    assert not project.goldens()
    assert project.run("--msprobe-golden", changed=True).ret == 1


def test_a_missing_backward_pass_fails_unless_it_is_meant(project):
    file = file_of(sample("tensor-L1/bench"), "Functional.linear.0.forward.input.0.pt")
    body = f"y = net(torch.load({str(file)!r})); (y * y).sum()"
    assert (
        write(project, sample("statistics-mix/bench"), body=body).check()["culprit"]["cause"] == "structure"
    )
    write(project, sample("statistics-mix/bench"), body=body, options="phase='forward'").passes()


@pytest.mark.parametrize(
    ("dump", "options", "words"),
    [
        ("nowhere", "", "*nowhere does not exist*"),
        (sample("two-rank"), "", "*has ranks 0-1, and this is a single process*"),
        (sample("debug"), "", "*Nothing in this run is paired*"),
        (sample("debug"), "strict=True", "*strict=*Leave them out*"),
        (sample("debug"), "store='checksum'", "*Leave out store=*"),
    ],
)
def test_errors(project, dump, options, words):
    write(project, dump, options=options).error(words)

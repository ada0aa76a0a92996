"""Large runs: what is kept in memory, where tensors go, and the limits."""

import shutil
import struct
import zipfile

import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st

from fixtures.faults import KERNELS, aten
from fixtures.small import scaled
from pytest_msprobe import MsprobeError
from pytest_msprobe.frameworks.torch.capture import saved_inputs
from pytest_msprobe.trace import bounds
from pytest_msprobe.trace.ranges import Ranges
from tests.support.project import blamed

LARGE = """
    def touching(position):
        def faulty(sound, x):
            result = sound(x)
            x.data.view(-1)[position] += 1
            return result
        return plant(aten.sin.default, faulty)

    def test(msprobe):
        with {}, msprobe.golden():
            x = torch.randn(300, 400).exp()
            x.sin()
            {}
            x.cos()
"""


@pytest.mark.parametrize("position", [0, 1, 77_777])
def test_one_element_written_in_a_large_input(project, position):
    """A large input is only sampled before a call, but hashed whole after it."""
    report = project.blames(
        LARGE.format(f"when_changed(touching({position}))", "pass"), op="sin", cause="kernel"
    )
    assert "overwrote its argument 0" in report["culprit"]["detail"]


def test_one_element_written_through_numpy(project):
    project.blames(LARGE.format("nullcontext()", "x.numpy()[3, 5] = 1 + CHANGED"), op="unseen_write")


def test_permuted_tensors_are_known_by_their_elements(project):
    source = """
        def test(msprobe):
            x = torch.randn(4, 8, 6, 6)
            x = x.to(memory_format=torch.channels_last) if os.environ.get("PERMUTE", "1") else x
            with when_changed(scaled(aten.neg.default)), msprobe.golden():
                x.neg().transpose(1, 2).abs()
    """
    project.blames(source, op="neg")
    assert {row["error"] for row in project.passes(PERMUTE="")["ops"]} == {0}


DEEP = """
    def test(msprobe):
        x = torch.randn(64, 256, requires_grad=True)
        with when_changed({}), msprobe.golden():
            y = x
            for _ in range(6):
                y = (y * 0.9 + x).tanh()
                y = (y + 0.1).relu_().exp() - 1
            y.sum().backward()
"""


@pytest.mark.parametrize(
    ("kernel", "op"), [("tanh_backward", "tanh"), ("threshold_backward", "relu_")], ids=["input", "copy"]
)
def test_a_rerun_from_inputs_that_moved_to_disk(project, monkeypatch, kernel, op):
    monkeypatch.setattr(saved_inputs, "BUFFER", 8192)
    report = project.blames(DEEP.format(f"scaled(aten.{kernel}.default, 1.001)"), op=op, phase="backward")
    assert "wrong on its own inputs" in report["text"]
    project.reproduces(report, scaled(getattr(aten, kernel).default, 1.001))


def test_full_disk_costs_only_the_rerun(project, monkeypatch):
    monkeypatch.setattr(saved_inputs, "BUFFER", 8192)
    monkeypatch.setattr(saved_inputs, "_SPARE", 1 << 60)
    report = project.blames(DEEP.format("scaled(aten.tanh_backward.default)"), op="tanh", phase="backward")
    assert "TMPDIR" in report["notes"][0]


def test_inputs_that_autograd_drops_fill_no_more_than_the_buffer(msprobe, monkeypatch):
    from torch.multiprocessing.reductions import StorageWeakRef

    monkeypatch.setattr(saved_inputs, "BUFFER", 1 << 18)
    y, memories = torch.randn(64, 256, requires_grad=True), []
    with msprobe.shadow() as check:
        for _ in range(30):
            y = y + 0.1
            memories.append(StorageWeakRef(y.untyped_storage()))
            y = y.tanh()
        alive = sum(not memory.expired() for memory in memories)
        y.sum().backward()
    assert alive * 64 * 256 * 4 <= 2 * saved_inputs.BUFFER
    assert not check.report.coverage["not_compared"]


TENSORS = """
    def test(msprobe):
        model = MLP()
        with when_changed(KERNELS["other_gelu"]()), msprobe.golden(model, store="tensor"):
            x = torch.randn(64, 32)
            model(x), model(x)
            torch.randn(1200, 1000).bfloat16().float()
"""


def test_each_distinct_tensor_is_stored_once_as_safetensors(project):
    project.passes(TENSORS)
    [path] = project.goldens()
    with zipfile.ZipFile(path) as archive:
        files = [archive.read(name) for name in archive.namelist() if name.startswith("tensors/")]
    assert len(files) == len(set(files))
    stored = [safetensors.deserialize(file)[0][1] for file in files]
    assert sorted(t["dtype"] for t in stored if t["shape"] == [1_200_000]) == ["BF16", "F32", "F32"]


@pytest.fixture
def remote(project):
    project.configure('[tool.pytest-msprobe]\nshrink_seconds = 0\ntensor_store = "../bucket"')
    bucket = project.path.parent / "bucket"
    shutil.rmtree(bucket, ignore_errors=True)
    project.write(TENSORS).record()
    return bucket


def test_tensors_in_a_store_of_their_own(project, remote):
    [(path, golden)] = project.goldens().items()
    assert len(golden) < 10_000
    assert b"bucket" not in zipfile.ZipFile(path).read("manifest.json")
    files = {file: file.stat().st_mtime_ns for file in remote.rglob("*.safetensors")}
    project.record()
    assert {file: file.stat().st_mtime_ns for file in remote.rglob("*.*")} == files
    assert "cosine" in project.check(changed=True)["text"]
    for cached in (project.path / ".msprobe/tensors").glob("*.safetensors"):
        cached.write_bytes(cached.read_bytes()[:-4] + b"oops")
    assert "cosine" in project.check(changed=True)["text"]  # fetched again
    shutil.rmtree(remote)
    assert "cosine" in project.check(changed=True)["text"]  # from the cache
    shutil.rmtree(project.path / ".msprobe/tensors")
    project.passes()
    project.error("*cannot be fetched from the tensor_store *bucket (it is not there)*", changed=True)


def test_corrupt_tensor_in_the_store(project, remote):
    for file in remote.rglob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:-4] + b"oops")
    project.error("*is corrupt in the tensor_store*", changed=True)
    assert not list(project.path.glob(".msprobe/tensors/*.safetensors"))
    project.configure("")
    project.error("*keeps its tensors in a store of their own*tensor_store*")


def test_store_by_url(project):
    project.configure('[tool.pytest-msprobe]\nshrink_seconds = 0\ntensor_store = "memory://goldens"')
    assert "cosine" in project.blames(TENSORS, op="gelu")["text"]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (
            '"s4://me:hunter2@bucket/x?key=hunter2"',
            "*tensor_store = 's4://bucket/x' (fsspec knows no such protocol)*",
        ),
        ('"test_model.py/below"', "*Cannot write to the tensor_store*"),
        ("3", "*tensor_store takes a folder or a URL*"),
    ],
)
def test_bad_store(project, value, message):
    project.configure(f"[tool.pytest-msprobe]\ntensor_store = {value}")
    result = project.write(TENSORS).error(message, arguments=["--msprobe-golden"])
    assert "hunter2" not in result.stdout.str()
    assert not project.goldens()


def test_faults_throughout_are_not_all_examined(project, monkeypatch):
    monkeypatch.setattr("pytest_msprobe.judge.run.changes.SUSPECTS_AFTER_FAULT", 5)
    source = """
        def test(msprobe):
            with when_changed(scaled(aten.exp.default)), msprobe.golden():
                for _ in range(20):
                    torch.randn(100).exp()
    """
    report = project.blames(source, name="exp")
    assert [row["status"] for row in report["ops"] if row["op"] == "exp"] == ["failed"] * 6 + [
        "not compared"
    ] * 14


def test_too_many_ops(project, monkeypatch):
    project.passes("""
        def test(msprobe):
            with msprobe.golden():
                for _ in range(30):
                    torch.ones(2)
    """)
    monkeypatch.setattr(bounds, "OPS", 20)
    project.error("*is beyond the limits of 20 ops*it has 30 ops*")
    project.error("*beyond the limit of 20 ops. Watch less*", arguments=["--msprobe-golden"])


@pytest.mark.parametrize("nest", ["nest.append(nest)", "for _ in range(2000): nest = [nest]"])
def test_too_deep(project, nest):
    project.write(f"""
        class Nesting(nn.Module):
            def forward(self, x):
                nest = [x.exp()]
                {nest}
                return nest

        def test(msprobe):
            with msprobe.golden():
                Nesting()(torch.ones(2))
    """).error("*more than 64 deep, or contains itself*", arguments=["--msprobe-golden"])


def test_goldens_that_would_fill_the_memory(project):
    project.passes(TENSORS.replace('store="tensor"', ""))
    [(path, sound)] = project.goldens().items()
    entry = sound.index(b"PK\x01\x02")  # the manifest's, in the directory
    path.write_bytes(sound[: entry + 24] + struct.pack("<I", 2**32 - 2) + sound[entry + 28 :])
    project.error("*is corrupt (manifest.json unpacks to over 500 times its size)*")
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("manifest.json", '{"options":' + "[" * 200_000)
    project.error("*is corrupt*")


def test_names_that_are_not_unicode(project):
    project.passes("""
        def test(msprobe):
            with msprobe.golden() as check:
                check.save(torch.ones(2).roll(2**62) * 1e30, os.fsdecode(b"\\xb2\\xe2"))
    """)


STEPS = """
    def test(msprobe):
        model = MLP()
        optimizer = torch.optim.Adam(model.parameters())
        with msprobe.golden(model, {}) as check:
            for step in range(8):
                for part in range(3):
                    faulty = f"{{step}}.{{part}}" == os.environ.get("AT")
                    with scaled(aten.gelu_backward.default, 1.0005) if faulty else nullcontext():
                        model(torch.randn(8, 32)).square().mean().backward()
                if not CHANGED:
                    nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
                optimizer.step()
                optimizer.zero_grad()
                check.step()
"""


def test_chosen_steps(project):
    report = project.passes(STEPS.format("steps=[1, '4-6']"))
    assert {row["step"] for row in report["ops"] if row["kind"] == "op"} == {1, 4, 5, 6}
    unwatched = project.check(AT="7.0")["culprit"]
    assert (unwatched["op"], unwatched["step"]) == ("grad", 7)
    culprit = project.check(AT="5.2")["culprit"]
    assert [culprit[key] for key in ("op", "phase", "step", "micro_batch")] == ["gelu", "backward", 5, 2]
    project.write(STEPS.format("steps='4-6'")).error("*recorded with steps='1,4-6'*")
    project.write(STEPS.format("steps='4-8'")).error(
        "*beyond the last step, which is 7*", arguments=["--msprobe-golden"]
    )


def test_chosen_micro_batches(project):
    report = project.passes(STEPS.format("micro_batches=1, steps=0"))
    assert {row["name"] for row in report["ops"] if row["op"] == "gelu"} == {
        "act/gelu#1",
        "act/gelu#1.backward",
    }
    assert blamed(project.check(AT="0.1")) == [("gelu", "backward")]


def test_scaled_gradient_is_seen_although_adam_hides_it(project):
    project.blames(STEPS.format("steps=0"), cause="structure")


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 5)), min_size=1))
def test_ranges_hold_what_they_name(spans):
    ranges = Ranges.parse("steps", [f"{first}-{first + more}" if more else first for first, more in spans])
    assert {n for n in range(40) if n in ranges} == {n for a, more in spans for n in range(a, a + more + 1)}
    assert Ranges.parse("steps", str(ranges)) == ranges


@pytest.mark.parametrize("given", ["6-4", "4-", "", -1, True, 1.5, [[1]], range(0), "1;2"])
def test_bad_ranges(given):
    with pytest.raises(MsprobeError, match="steps= takes numbers from 0 and ranges"):
        Ranges.parse("steps", given)


ON_DEVICE = """
    from fixtures.architectures import ARCHITECTURES

    def test(msprobe):
        model, step = ARCHITECTURES[{!r}](torch.{})
        with when_changed({}), msprobe.golden(model, summaries=os.environ.get("WHERE", "host")):
            step()
"""


@pytest.mark.parametrize(
    ("name", "dtype"), [("convnet_adamw", "float32"), ("llama_eager_padded", "bfloat16"), ("gru", "float64")]
)
def test_summaries_from_the_device_agree_with_the_hosts(project, name, dtype):
    project.write(ON_DEVICE.format(name, dtype, "nullcontext()")).record()
    host, device = project.passes(), project.passes(WHERE="device")
    assert device["compared"] >= host["compared"]
    assert not device["notes"]
    # An update is the small difference of two fingerprints, so their rounding weighs more in it.
    tensors = [row for row in device["ops"] if row["tensor"] != "update"]
    assert all((row["error"] or 0) < (1e-14 if row["dtype"] == "float64" else 2e-6) for row in tensors)
    project.record(WHERE="device")
    assert project.passes(WHERE="device")["compared"] == device["compared"]
    project.passes()


def test_fault_is_found_from_the_device(project):
    project.write(ON_DEVICE.format("bert", "float32", "KERNELS['other_gelu']()")).record()
    report = project.check(changed=True, WHERE="device")
    assert blamed(report)[0] == ("gelu", "forward")
    project.reproduces(report, KERNELS["other_gelu"]())


@pytest.mark.parametrize("fill", ["float('-inf')", "float('nan')", "-1e9", "torch.finfo().min", "1e-30"])
def test_special_values_on_the_device(project, fill):
    project.write(f"""
        def test(msprobe):
            x = torch.zeros(700, 500)
            x[:400], x[500, 3 + CHANGED], x[501, :9] = {fill}, {fill}, {fill}
            with msprobe.golden(summaries=os.environ.get("WHERE", "host")):
                x.clone()
    """).record("-W", "ignore")
    project.passes(WHERE="device")
    assert not project.check(changed=True, WHERE="device")["passed"]

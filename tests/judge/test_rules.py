"""Tolerance rules, and the file that they are read from."""

import re

import pytest

from pytest_msprobe.config import read_project

TEST = """
    {marker}
    def test_step(msprobe):
        model, x = nn.Sequential(MLP(), MLP()).to(torch.{dtype}), torch.randn(8, 32).to(torch.{dtype})
        with when_changed({fault}), msprobe.golden(model, {options}):
            model(x).square().sum().backward()
"""
TABLE = "[[tool.pytest-msprobe.tolerance]]\n"


def source(options="", marker="", dtype="float32", fault="scaled(aten.gelu.default)"):
    return TEST.format(options=options, marker=marker, dtype=dtype, fault=fault)


@pytest.mark.parametrize(
    ("rule", "passes"),
    [
        ('op = "gelu"\nrel_l2 = 0.05', True),
        ('op = "gelu"\nrel_l2 = 0.002', False),
        ('op = "g*"\nrtol = 0.05\natol = 0', True),
        ('op = "gelu"\natol = 0.05', True),
        ('module = "*.act"\nphase = "forward"\nignore = true', True),
        ('module = "1"\nignore = true', False),
        ('op = "gelu"\nphase = "backward"\nrel_l2 = 0.05', False),
        ('op = "gelu"\ndtype = "fp32"\ndevice = "cpu"\ntest = "test_step"\nrel_l2 = 0.05', True),
        ('op = "gelu"\ntest = "test_model.py::*"\nrel_l2 = 0.05', True),
        ('op = "gelu"\ntest = "test_other"\nrel_l2 = 0.05', False),
        ('op = "gelu"\ndevice = "npu"\nrel_l2 = 0.05', False),
        (f'op = "gelu"\nrel_l2 = 0.05\n{TABLE}module = "0"\nexact = true', False),
        (f'op = "gelu"\nexact = true\n{TABLE}op = "gelu"\nrel_l2 = 0.05', True),
    ],
)
def test_project_rules(project, rule, passes):
    project.write(source()).record()
    project.configure(TABLE + rule)
    report = project.check(changed=True)
    assert report["passed"] == passes
    assert passes or report["culprit"]["name"] == "0.act/gelu"


def test_call_beats_marker_beats_project(project):
    project.configure(TABLE + 'op = "gelu"\nrel_l2 = 1e-3')
    assert (
        "pyproject.toml [[tool.pytest-msprobe.tolerance]], rule 1"
        in project.blames(source(), limit=1e-3)["text"]
    )
    marker = "@pytest.mark.msprobe_tolerance(op='gelu', rel_l2=2e-3)"
    assert (
        "set by @pytest.mark.msprobe_tolerance" in project.blames(source(marker=marker), limit=2e-3)["text"]
    )
    report = project.blames(source("tolerance={'op': 'gelu', 'rtol': 3e-3}", marker), limit=3e-3)
    assert "set by tolerance= in test_step" in report["text"]
    assert "applied to norms" in report["text"]


def test_exact_is_tighter_than_the_default(project):
    tiny = "scaled(aten.gelu.default, 1 + 2**-22)"
    project.blames(source("tolerance={'exact': True}", fault=tiny), op="gelu", module="0.act")


def test_accepted_error_hides_no_other_fault(project):
    faults = "scaled(aten.gelu.default)), when_changed(scaled(aten.gelu_backward.default, 1.5)"
    options = "tolerance={'op': 'gelu', 'phase': 'forward', 'rel_l2': 0.05}"
    project.blames(source(options, fault=faults), op="gelu", phase="backward")


@pytest.mark.parametrize(
    ("limit", "passes"),
    [
        ("'cosine': 0.999", True),
        ("'ulp': 1e9", True),
        ("'ulp': 100", False),
        ("'rtol': 0.011", True),
        ("'rtol': 0.009", False),
    ],
)
def test_limits_on_full_tensors(project, limit, passes):
    rules = (
        f"tolerance=[{{'op': 'gelu', 'ignore': True}}, {{'module': '0.act', 'phase': 'forward', {limit}}}]"
    )
    project.write(source(f"store='tensor', {rules}")).record()
    assert project.check(changed=True)["passed"] == passes


@pytest.mark.parametrize(
    ("store", "limit"),
    [("fingerprint", "cosine"), ("fingerprint", "ulp"), ("checksum", "rel_l2"), ("structure", "rtol")],
)
def test_limit_that_the_store_cannot_evaluate(project, store, limit):
    project.write(source(f"store={store!r}")).record()
    project.configure(f'{TABLE}op = "gelu"\n{limit} = 1')
    for arguments in ([], ["--msprobe-golden"]):
        project.error(
            f"*rule 1*sets {limit} for 0.act/gelu, which a {store} golden cannot evaluate*",
            arguments=arguments,
        )


@pytest.mark.parametrize(
    "fault",
    [
        "scaled(aten.gelu.default, 1.1, dtypes=None)",
        "scaled(aten.gelu_backward.default, dtypes=None)",
        "__import__('unittest.mock').mock.patch.object(model[0].act, 'approximate', 'tanh')",
        "__import__('unittest.mock').mock.patch.object(model[0].norm, 'eps', 1e-2)",
    ],
)
def test_the_suggested_rule_accepts_the_failure(project, fault):
    text = project.blames(source(fault=fault))["text"]
    project.configure("\n".join(re.findall(r"^E\s+(\[\[tool.*|\w+ = .*)$", text, re.MULTILINE)))
    project.passes(changed=True)


@pytest.mark.parametrize("factor", [1.001, 2])
def test_no_rule_is_suggested_for_a_kernel_that_float64_shows_to_be_wrong(project, factor):
    text = project.blames(source(fault=f"scaled(aten.gelu.default, {factor})"), cause="kernel")["text"]
    assert "The op is wrong on its own inputs" in text
    assert "tolerance" not in text
    assert "--msprobe-golden" not in text


@pytest.mark.parametrize("spelling", ["'bf16'", "'BF16'", "'torch.bfloat16'", "torch.bfloat16", "'bfloat*'"])
def test_dtype_spellings(project, spelling):
    options = f"tolerance={{'op': 'gelu', 'dtype': {spelling}, 'rel_l2': 0.9}}"
    project.write(source(options, dtype="bfloat16", fault="scaled(aten.gelu.default, 1.2)")).record()
    project.passes(changed=True)


def test_rule_that_matches_nothing(project):
    project.configure(f'{TABLE}op = "gleu"\nrel_l2 = 0.1\n{TABLE}op = "gelu"\nrel_l2 = 0.1')
    text = project.passes(source("tolerance={'module': 'decoder', 'ignore': True}"))["text"]
    assert re.findall(r"matches nothing in this run: .*\((.*)\)", text) == [
        'op = "gleu", rel_l2 = 0.1',
        'module = "decoder", ignore = true',
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TABLE + "rtoll = 1", "rule 1: unknown key 'rtoll'. Did you mean 'rtol'?"),
        (TABLE + 'rtol = "1e-3"', "rtol takes a number of 0 or more, without quotes*"),
        (TABLE + "rel_l2 = nan", "rel_l2 takes a number*"),
        (TABLE + "cosine = 2", "from 0 to 1*"),
        (TABLE + 'op = "gelu"', "sets no limit*"),
        (TABLE + "exact = true\nrtol = 1", "exact and rtol contradict*"),
        (TABLE + 'dtype = "float61"\nrtol = 1', "unknown dtype 'float61'. Did you mean*"),
        (TABLE + 'phase = "back"\nrtol = 1', "unknown phase 'back'*"),
        (TABLE + 'op = ["a", "b"]\nrtol = 1', "op takes one glob*"),
        (TABLE + "rtol = \n", "is not valid TOML*line 2*"),
        ("[[tool.pytest-msprobe.tolerances]]", "unknown key 'tolerances'. Did you mean 'tolerance'?"),
        ("[tool.pytest_msprobe]", "Rename it to*"),
        ("[tool.pytest-msprobe]\nseed = -1", "seed takes a whole number*"),
    ],
)
def test_mistakes_in_the_project_file(project, text, message):
    project.configure(text)
    assert (
        project.write(source()).error(f"ERROR: pyproject.toml*{message}", arguments=["-c", "tox.ini"]).ret
        == 4
    )


def test_mistake_in_a_marker(project):
    project.write(source(marker="@pytest.mark.msprobe_tolerance(rel=1)"))
    project.error("*msprobe_tolerance in test_model.py: unknown key 'rel'*")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_file_as_people_save_it(tmp_path, encoding, newline):
    path = tmp_path / "pyproject.toml"
    path.write_bytes(f'{TABLE}op = "gelu"  # 误差\nrtol = 1e-2\n'.replace("\n", newline).encode(encoding))
    [rule] = read_project(path).rules
    assert (rule.selectors, rule.limits) == ({"op": "gelu"}, {"rtol": 0.01})


def test_project_file_with_a_bom(project):
    """pytest refuses such a file before any plugin loads, unless -c gives it another one to read."""
    project.write(source()).record()
    (project.path / "pyproject.toml").write_bytes(f'{TABLE}op = "gelu"\nrel_l2 = 0.05'.encode("utf-8-sig"))
    project.run("-c", "tox.ini", changed=True).assert_outcomes(passed=1)


def test_project_file_is_found_from_the_rootdir(project, monkeypatch):
    project.write(source()).record()
    (project.path / "pyproject.toml").write_bytes(f'{TABLE}op = "gelu"\r\nrel_l2 = 0.05\r\n'.encode())
    monkeypatch.chdir(project.pytester.mkdir("elsewhere"))
    project.run("../test_model.py", changed=True).assert_outcomes(passed=1)

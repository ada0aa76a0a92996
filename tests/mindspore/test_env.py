"""`pytest-msprobe env` with MindSpore."""

from pytest_msprobe.tools.env import machine


def test_goldens_and_this_machine(cli, project, monkeypatch):
    project.write("""
        def test(msprobe):
            model = nn.Dense(16, 8)
            model.weight.set_data(model.weight * (1 + CHANGED))
            with msprobe.golden(model):
                model(ops.ones((4, 16)))
    """)
    project.record("--msprobe-dir=a")
    project.record("--msprobe-dir=b", changed=True)
    assert cli.report("env", project.path / "b", project.path / "a", code=1)["culprit"]["name"] == "weight"
    monkeypatch.setattr(machine, "find_spec", lambda name: name == "mindspore")
    monkeypatch.setenv("MS_JIT", "0")
    report = cli.report("env", project.path / "a", code=1)
    assert (report["culprit"]["name"], report["other_differences"]) == ("MS_JIT", [])

"""The timeline of a MindSpore model's ops and cells."""

from tests.support.timelines import encloses, named, times, traced


def test_cells_and_ops_have_host_times(project):
    project.write(
        """
        def test(msprobe):
            run = step(model := MLP(), randn(8, 32))
            with msprobe.golden(model):
                run()
        """
    ).record()
    goldens = project.goldens()
    [(report, slices)] = traced(project, "--msprobe-golden").values()
    assert project.goldens() == goldens
    ops = named(slices, "op")
    cells = named(slices, "module")
    assert times(report) == {name: op["args"]["time"] for name, op in ops.items()}
    assert all(times(report).values())
    assert encloses(cells["act"], ops["act/tanh"])
    assert encloses(cells["MLP.backward"], ops["act/tanh.backward"])

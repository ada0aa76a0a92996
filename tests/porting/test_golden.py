"""A golden that is recorded from torch checks the MindSpore port."""

import pytest

from tests.porting.test_compare import BATCHES, MISTAKES
from tests.support.project import only_rounding

SOURCE = """
import torch

from fixtures import originals

NAMES = {{"gamma": "weight", "beta": "bias", "embedding_table": "weight"}}
NAMES |= {{"moving_mean": "running_mean", "moving_variance": "running_var"}}

def test(msprobe):
    original, batch = originals.{model}(), ports.{batch}()
    if os.environ.get("ORIGINAL"):
        optimizer = torch.optim.SGD(original.parameters(), 0.1)
        with msprobe.golden(original, {options}) as check:
            for _ in range({steps}):
                optimizer.zero_grad()
                original(torch.tensor(batch)).square().mean().backward()
                if {steps} > 1:
                    optimizer.step()
                check.step()
        return
    port = ports.{model}({mistake}).set_train()
    for name, parameter in port.parameters_and_names():
        name = ".".join(NAMES.get(part, part) for part in name.split("."))
        parameter.set_data(ms.Tensor(original.state_dict()[name].numpy()))
    optimizer = nn.SGD(port.trainable_params(), 0.11 if CHANGED else 0.1)
    with msprobe.golden(port, {options}) as check:
        for _ in range({steps}):
            _, grads = step(port, batch)()
            if {steps} > 1:
                optimizer(grads)
            check.step()
"""


def recorded(project, model, mistake="", options="", steps=1):
    source = SOURCE.format(model=model, batch=BATCHES[model], mistake=mistake, options=options, steps=steps)
    project.write(source).record(ORIGINAL="1")
    return project


@pytest.mark.parametrize("options", ["", "level='module'", "store='tensor'"])
@pytest.mark.parametrize("model", BATCHES)
def test_a_right_port_agrees(project, model, options):
    report = recorded(project, model, options=options).passes()
    gradients = [row for row in report["ops"] if row["kind"] == "gradient" and not only_rounding(row)]
    assert {row["status"] for row in gradients} == {"passed"}


@pytest.mark.parametrize(
    ("model", "mistake", "layer"), [mistake[:3] for mistake in MISTAKES[:4] + MISTAKES[5:]]
)
def test_a_mistake_is_blamed_on_its_layer(project, model, mistake, layer):
    assert recorded(project, model, mistake).check()["culprit"]["module"] == layer


@pytest.mark.parametrize("model", BATCHES)
def test_training(project, model):
    recorded(project, model, steps=3).passes()
    culprit = project.check(changed=True)["culprit"]
    assert (culprit["op"], culprit["step"]) == ("sgd", 0)


def test_weights_that_were_not_loaded(project):
    recorded(project, "Transformer")
    source = (project.path / "test_model.py").read_text()
    (project.path / "test_model.py").write_text(
        source.replace("parameter.set_data(", "'up' in name or parameter.set_data(")
    )
    culprit = project.check()["culprit"]
    assert (culprit["module"], culprit["cause"]) == ("blocks.0.up", "parameters")

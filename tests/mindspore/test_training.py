"""Goldens over many steps, on real training."""

import json

import pytest

TRAINING = """
FAULT = os.environ.get("FAULT")

def test(msprobe):
    model, batch = {model}
    model.set_train()
    rate = nn.ExponentialDecayLR(2e-3 if FAULT == "schedule" else 1e-3, 0.9, 10)
    optimizer = nn.AdamWeightDecay(model.trainable_params(), rate, eps=1e-6 if FAULT == "epsilon" else 1e-8)
    differentiate = ms.value_and_grad(lambda x: model(x).square().mean(), None, optimizer.parameters)
    with when_changed(rounded_otherwise()), msprobe.golden(model, optimizer=optimizer, steps=0) as check:
        for step in range(min({steps}, int(os.environ.get("LAST", {steps})) + 1)):
            with plant_backward("{op}") if FAULT == "gradient" and step >= 2 else nullcontext():
                loss, grads = differentiate(ms.Tensor(batch(step)))
            if FAULT == "stale" and step:
                grads = tuple(new + old for new, old in zip(grads, earlier))
            earlier, before = grads, model.head.weight.asnumpy().copy()
            optimizer(grads)
            if FAULT == "skipped" and step == 1:
                model.head.weight.set_data(ms.Tensor(before))
            check.step(loss)
"""


@pytest.mark.parametrize(
    ("model", "op", "first", "faults"),
    [
        ("ports.Transformer(16), ports.tokens", "layer_norm", "norm.beta.grad", ["stale"]),
        ("ports.ConvNet(), ports.images", "relu", "down.norm.beta.grad", ["skipped", "epsilon", "schedule"]),
    ],
    ids=["transformer", "convnet"],
)
def test_training(project, model, op, first, faults):
    project.write(TRAINING.format(model=model, op=op, steps=4)).record()
    assert any(row["error"] for row in project.passes(changed=True)["ops"] if row["step"] == 3)
    expected = {
        "gradient": (2, first, ""),
        "epsilon": (0, "AdamWeightDecay", "eps: 1e-08 -> 1e-06"),
        "schedule": (0, "AdamWeightDecay", "learning_rate: 0.001 -> 0.002"),
        "skipped": (1, "head.weight", "skipped its update"),
        "stale": (1, "head.bias.grad", "zero_grad is missing"),
    }
    for fault in ["gradient", *faults]:
        step, name, words = expected[fault]
        report = project.check(FAULT=fault, LAST=str(step))
        assert (report["culprit"]["step"], report["culprit"]["name"]) == (step, name)
        assert words in report["text"]


def test_a_compiled_step_shows_its_parameters_and_state(project):
    report = project.blames(
        """
        def test(msprobe):
            model = MLP()
            optimizer = nn.Momentum(model.trainable_params(), 0.01, 0.9)
            with_loss = nn.WithLossCell(model, nn.MSELoss())
            differentiate = ms.value_and_grad(with_loss, None, optimizer.parameters)

            @ms.jit
            def train(x, y):
                loss, grads = differentiate(x, y)
                optimizer(grads)
                return loss

            with msprobe.golden(model, optimizer=optimizer, steps=0, level="module") as check:
                for step in range(3):
                    train(randn(4, 32), randn(4, 8) + 0.01 * (CHANGED and step == 2))
                    check.step()
        """,
        step=2,
    )
    assert report["culprit"]["name"].endswith(".moments")


def test_optimizers_are_followed_with_no_name_and_no_step(project):
    project.write("""
        @pytest.mark.parametrize("case", ["function", "cell", "two", "late"])
        def test(msprobe, case):
            model = nn.SequentialCell(nn.Dense(4, 4), nn.Tanh(), nn.Dense(4, 2))
            rates = nn.ExponentialDecayLR(0.01, 0.89 if CHANGED else 0.9, 2, is_stair=True)
            parts = [model[0], model[2]] if case == "two" else [model]
            optimizers = [nn.Momentum(part.trainable_params(), rates, 0.9) for part in parts]
            with_loss = nn.WithLossCell(model, nn.MSELoss())
            cell = nn.TrainOneStepCell(with_loss, optimizers[0])
            with when_changed(rounded_otherwise()), msprobe.golden(model, steps=0) as check:
                for step in range(4):
                    x, y = randn(3, 4), randn(3, 2)
                    if case == "cell":
                        cell(x, y)
                    for optimizer in optimizers * (case != "cell"):
                        optimizer(ms.grad(with_loss, None, optimizer.parameters)(x, y))
                    if case == "late" and step % 2:
                        check.step()
    """).record()
    project.run().assert_outcomes(passed=4)
    project.run("--msprobe-out=out", changed=True)
    reports = [json.loads(file.read_text()) for file in project.path.glob("out/reports/*.json")]
    found = {r["test"].partition("[")[2][:-1]: (r["culprit"]["step"], r["culprit"]["cause"]) for r in reports}
    assert found == {
        "function": (2, "arguments"),
        "cell": (2, "arguments"),
        "two": (2, "arguments"),
        "late": (1, "arguments"),
    }

"""msprobe.monitor on training in MindSpore."""

import textwrap

TRAINING = """
from pytest_msprobe import NumericalMismatch

def train(model, optimizer, steps, batch, change=lambda step, name, grad: grad, before=lambda step: None):
    names = {id(parameter): name for name, parameter in model.parameters_and_names()}
    gradients = ms.value_and_grad(lambda x: (model(x) - 1).square().mean(), None, optimizer.parameters)
    for step in range(steps):
        before(step)
        _, grads = gradients(ms.Tensor(batch(step)))
        optimizer(tuple(change(step, names[id(p)], grad) for p, grad in zip(optimizer.parameters, grads)))

def rows(step):
    return np.random.randn(8, 32).astype(np.float32)

def failure(msprobe, model, optimizer, *args, **kwargs):
    with pytest.raises(NumericalMismatch) as caught, msprobe.monitor(model, optimizer):
        train(model, optimizer, *args, **kwargs)
    print(caught.value)
    culprit = caught.value.report.culprit
    return culprit.name, culprit.cause, culprit.step
"""


def test_healthy_and_faulty_training(project):
    source = """
        def test_convnet(msprobe):
            model = ports.ConvNet().set_train()
            rates = [0.0] * 12 + [1e-3] * 38
            optimizer = nn.Adam(model.trainable_params(), rates)
            with msprobe.monitor(model, optimizer) as monitor:
                train(model, optimizer, 50, ports.images)
            last = monitor.history.query("step == 49")
            assert set(last.kind) == {
                "activation", "activation_gradient", "micro_gradient", "gradient", "weight", "moment"
            }
            own, taken = last.query("name == 'head.weight' and kind != 'weight'").norm
            assert own == taken

        def test_jump(msprobe):
            model = ports.Transformer(width=16, length=8)
            optimizer = nn.Momentum(model.trainable_params(), 0.01, 0.5)
            def change(step, name, grad):
                return grad * 100 if step >= 20 and name == "blocks.1.up.weight" else grad
            found = failure(msprobe, model, optimizer, 22, lambda step: ports.tokens(step, 4, 8), change)
            assert found == ("blocks.1.up.weight.grad", "jump", 20)

        def test_nan(msprobe):
            model = MLP()
            def before(step):
                model.act.construct = ops.log if step == 2 else ops.tanh
            optimizer = nn.SGD(model.trainable_params(), 0.01)
            found = failure(msprobe, model, optimizer, 3, rows, before=before)
            assert found == ("act.output", "non-finite", 2)

        def test_nan_in_backward(msprobe):
            model = MLP()
            model.act.construct = lambda x: x + (x * 0).sqrt()
            optimizer = nn.SGD(model.trainable_params(), 0.01)
            assert failure(msprobe, model, optimizer, 2, rows) == ("act.backward", "non-finite", 0)

        def test_stuck(msprobe):
            class Forgetful(nn.Optimizer):
                def construct(self, grads):
                    for parameter, grad in list(zip(self.parameters, grads))[1:]:
                        ops.assign_sub(parameter, 0.01 * grad)
            model = MLP()
            optimizer = Forgetful(0.01, model.trainable_params())
            assert failure(msprobe, model, optimizer, 3, rows) == ("up.weight", "stuck", 0)
        """
    project.write(TRAINING + textwrap.dedent(source)).run("-s").assert_outcomes(passed=5)


def test_it_changes_no_bit_and_nests_with_a_golden(project):
    source = """
        @pytest.mark.parametrize("outside", [False, True])
        def test(msprobe, outside):
            model = MLP()
            optimizer = nn.SGD(model.trainable_params(), 0.01)
            checks = [msprobe.golden(model, store="checksum", strict=True)]
            checks.insert(not outside, msprobe.monitor(model, optimizer) if CHANGED else nullcontext())
            with checks[0], checks[1]:
                train(model, optimizer, 2, rows)
        """
    project.write(TRAINING + textwrap.dedent(source)).record()
    project.run(changed=True).assert_outcomes(passed=2)

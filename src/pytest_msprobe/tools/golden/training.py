"""A golden check, which follows every optimizer that steps inside it and counts the steps."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack

from pytest_msprobe import frameworks
from pytest_msprobe.check.op_check import OpCheck, OpReceiver, Steps
from pytest_msprobe.check.setup import Setup
from pytest_msprobe.errors import MsprobeError
from pytest_msprobe.frameworks.both import BothFrameworks
from pytest_msprobe.frameworks.optimizers import Update
from pytest_msprobe.frameworks.protocol import HasDeviceQueue, Recorder, Trainee
from pytest_msprobe.tools.golden.history.recorder import HistoryRecorder
from pytest_msprobe.tools.golden.step_boundaries import Held, StepCounter
from pytest_msprobe.trace.builder import Builder
from pytest_msprobe.trace.history import COUNTED, FINDS_OPTIMIZERS, was_named
from pytest_msprobe.trace.step_counting import Recount


def _trainees(model: object, optimizer: object) -> list[Trainee]:
    """One for each framework that the block may turn out to use."""
    framework = frameworks.require(optimizer, model)
    if not isinstance(framework, BothFrameworks):
        return [framework.trainee(model, optimizer)]
    torch, mindspore = frameworks.installed()
    return [torch.trainee(None if callable(model) else model, optimizer), mindspore.trainee(model, optimizer)]


class _TrainingSteps(Steps):
    """Listens to the passes and optimizer updates of one run, keeps its history, and ends its steps."""

    def __init__(self, builder: Builder, recorder: Recorder, setup: Setup, trainees: list[Trainee]) -> None:
        super().__init__(builder, recorder)
        self._trainees = trainees
        self._root = setup.context.root
        self._notes: HistoryRecorder | None = None
        self._queue = recorder.device_queue() if isinstance(recorder, HasDeviceQueue) else None
        self._recount: Recount | None = None
        golden = builder.golden
        # A check counts as its golden did. A recording counts updates until step() is called.
        counts = golden is None or bool(golden.options.get(COUNTED))
        self._counter = StepCounter(self._end_by_update, self._others_wait) if counts else None
        # A named optimizer keeps the loss in its course alone.
        self._saves_loss = setup.optimizer is None if golden is None else not was_named(golden.course)
        self._named = setup.optimizer is not None

    def install_hooks(self, hooks: ExitStack) -> None:
        """Listen to the optimizers, unless the golden comes from a release that did not follow them."""
        golden = self._builder.golden
        old = golden is not None and golden.version < FINDS_OPTIMIZERS
        if golden is not None and old and golden.course is None:
            return
        if self._named:
            self._notes = HistoryRecorder(
                self._trainees[0], self._builder, self._root, self._queue, late=False
            )
        for trainee in self._trainees:
            hooks.enter_context(trainee.listening(self, only_named=old and self._named))

    def before_pass(self) -> None:
        if self._counter:
            self._counter.before_pass()

    def before_update(self, trainee: Trainee, update: Update) -> None:
        if self._notes is None:
            self._notes = HistoryRecorder(trainee, self._builder, self._root, self._queue, late=True)
        if trainee is not self._notes.trainee:  # one course holds one framework's optimizers
            return
        if self._counter and not update.nested:
            self._counter.before_update(update.optimizer, frozenset(update.groups))
        if not update.skipped:
            self._notes.before_update(update)

    def after_update(self) -> None:
        if self._counter:
            self._counter.after_update()

    def _others_wait(self, updated: Held) -> bool:
        return self._notes is not None and self._notes.trainee.has_other_optimizer(updated)

    def _end_by_update(self) -> None:
        assert self._notes is not None
        builder = self._builder
        builder.trace.options[COUNTED] = True
        if builder.golden is None and self._recount is None:
            self._recount = Recount(builder)
        self._notes.end_step()
        first_record = len(builder.trace.ops)
        self._recorder.end_step()
        if self._recount and self._recount.is_open:
            self._recount.step_ended(first_record)
        builder.next_step()

    def step(self, loss: object) -> None:
        """End a step because the user says so. From then on, updates no longer end steps."""
        __tracebackhide__ = True
        builder = self._builder
        notes = self._notes
        mean = None if loss is None or notes is None else notes.read_loss(loss)
        if self._named and notes and loss is not None and mean is None:
            raise MsprobeError(
                f"step() takes the loss as a number, a tensor or a list of them, not {type(loss).__name__}."
            )
        if loss is not None and self._saves_loss:
            self._recorder.save(loss, "loss")
        counter = self._counter
        self._counter = None
        recount = self._recount if self._recount and self._recount.is_open else None
        if counter and builder.step > builder.options.first_step and not recount:
            builder.note(
                f"step() was first called in step {builder.step}; until then, each update was a step"
            )
            if not counter.has_begun:  # the update has ended it
                return
        shares_copy = self._queue is not None and not recount  # the recorder's, from the device
        if notes and shares_copy:
            notes.end_step(mean)
        self._recorder.end_step()
        if recount and notes:
            recount.choose_hand()
            notes.merge_steps()
            del builder.trace.options[COUNTED]
        if notes and not shares_copy:
            notes.end_step(mean)
        builder.next_step()

    def end_last_step(self) -> None:
        """The end of the block ends its last step."""
        builder = self._builder
        notes = self._notes
        golden = self._builder.golden
        if notes is None:
            return
        if self._counter:
            builder.trace.options[COUNTED] = True
        if notes.has_update or builder.selection.ran or builder.step == builder.options.first_step:
            notes.end_step(idle=not notes.has_update and builder.step > builder.options.first_step)
        never_stepped = not self._counter and builder.step == builder.options.first_step
        if never_stepped and golden and golden.course and golden.course.ops[-1].scope.step > builder.step:
            builder.note("the golden's steps were ended with step(), which this run has not called")

    def after_recording(self) -> None:
        if self._recount:
            self._recount.finish()


def training_check(model: object, setup: Setup, make_receiver: Callable[[ExitStack], OpReceiver]) -> OpCheck:
    """Return a check on ops that also follows the model's optimizers, and counts steps by their updates."""
    framework = None
    named_trainees = None
    if setup.optimizer is not None:
        if setup.options.store == "structure":
            raise MsprobeError(
                "optimizer= compares numbers, and store='structure' keeps none. Leave one out."
            )
        named_trainees = _trainees(model, setup.optimizer)  # A wrong optimizer= raises here, at the call.
        framework = frameworks.require(setup.optimizer, model)

    def make_steps(builder: Builder, recorder: Recorder) -> Steps:
        return _TrainingSteps(builder, recorder, setup, named_trainees or _trainees(model, None))

    return OpCheck(model, setup, make_receiver, framework, make_steps)

"""What a check needs from a framework."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar, runtime_checkable

from pytest_msprobe.frameworks.cotangents import Cotangents, Returned
from pytest_msprobe.frameworks.optimizers import Update, UpdateSettings
from pytest_msprobe.judge.call.flat_replay import Recorded, Witness
from pytest_msprobe.judge.call.replay import Subject
from pytest_msprobe.repro.case import Case
from pytest_msprobe.repro.sample import Sample
from pytest_msprobe.trace.builder import Builder
from pytest_msprobe.trace.records import Array, Summary, Value

T = TypeVar("T")


@dataclass(frozen=True)
class Baseline:
    """Where and how calls are done again."""

    device: str = "cpu"
    references: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # by the op's name
    portable: bool = False  # the user's own functions may be given the baseline's tensors


@dataclass(frozen=True)
class Side:
    device: str
    dtype: str | None = None

    def __str__(self) -> str:
        return f"{self.device} in {self.dtype}" if self.dtype else self.device


@dataclass(frozen=True)
class Weight:
    names: tuple[str, ...]  # several, if it is tied
    array: Array
    required: bool  # it is learned, or a statistic in use; the other framework may keep a constant elsewhere
    saved: bool = True  # a checkpoint holds it


class Call(Recorded, Protocol):
    def case(self, slot: str, root: Path, baseline: Baseline | None = None) -> Case:
        """The call as source code that ends with the output ``slot``. Raises NoRepro."""

    def against(self, baseline: Baseline) -> Subject: ...

    def sample(self) -> Sample:
        """Raises NotRedone if its arguments cannot be varied."""

    def varied(self, sample: Sample, baseline: Baseline) -> Call:
        """Make the call anew. Raises NotRedone if the baseline or the op refuses the sample."""


def witness(call: Call | None, baseline: Baseline) -> Witness | None:
    """The call as a judge takes it."""
    return None if call is None else Witness(call, partial(call.against, baseline))


# Most calls are never looked at again, so they are made ready only on demand. Ask before ``receive`` returns.
Offer = Callable[[], Call | None] | None


class Sink(Protocol):
    replays: bool  # whether it wants the calls, which hold on to their tensors

    def receive(self, index: int, offer: Offer, arrays: Mapping[int, Array]) -> None:
        """An op has joined the trace. ``arrays``, the tensors that the options keep, is valid only now."""


@dataclass(frozen=True)
class CustomOp:
    """A user's function, the attribute ``name`` of ``owner``, to record as one op."""

    owner: object
    name: str


class Network(Protocol):
    """The ranks of a distributed run. ``put`` and ``get`` raise ConnectionError if their store is gone."""

    rank: int
    size: int

    def is_current(self) -> bool:
        """False once its process group has been destroyed."""

    def put(self, key: str, data: bytes) -> None: ...

    def get(self, key: str) -> bytes | None:
        """It does not wait."""

    def launched(self) -> dict[str, int]:
        """How many collectives this rank has started, by group, as in ``0,1``; or messages, as in ``0>1``."""

    def unfinished(self) -> list[str]:
        """The groups, named in the same way, on which its latest one is still under way."""

    def sever(self) -> None:
        """Make every collective fail that waits for this rank, or that it waits for."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Surroundings:
    custom: Sequence[CustomOp]
    root: Path
    dumps: Path
    network: Network | None


class Recorder(Protocol):
    def start(self) -> None: ...

    def stop(self) -> None:
        """Undo every patch, whatever has happened."""

    def finish(self) -> None:
        """Record how the run left its state, and raise whatever went wrong while watching."""

    def end_step(self) -> None: ...

    def save(self, value: object, name: str) -> None: ...

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Returned:
        """Call a module or a function, and record what it returns as ``output``."""

    def call(
        self, op: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], cotangents: Cotangents
    ) -> None:
        """Record one call as one op, on copies of its tensors; its backward too if any needs a gradient."""


class DeviceQueue(Protocol):
    """Work on tensors where they lie. Use it unseen. Results come when the recorder next ends a step."""

    def describe(self, tensor: object) -> Value | None:
        """Its dtype and shape; or None, unless it is a tensor that the other methods take."""

    def summarise(self, tensor: Any, receive: Callable[[Summary], None]) -> None: ...

    def copy(self, tensor: Any, receive: Callable[[Array], None]) -> None:
        """Its elements as they are now."""

    def count_small(self, tensor: Any, stride: int, share: float, receive: Callable[[Array], None]) -> None:
        """Among every ``stride``-th element: the zeros, and all below this share of the typical size."""


@runtime_checkable
class HasDeviceQueue(Protocol):
    """A recorder that can make its summaries on the device."""

    def device_queue(self) -> DeviceQueue | None:
        """None unless the check has asked for that."""


class Listener(Protocol):
    """Hears what a golden needs to follow optimizers and count their steps."""

    def before_pass(self) -> None:
        """A module that can learn is about to be called for training, outside every other module."""

    def before_update(self, trainee: Trainee, update: Update) -> None:
        """No recorder sees what this does."""

    def after_update(self) -> None: ...


class Trainee(Protocol):
    """A model and its optimizers. Tensors are the framework's own, by their parameter's dotted name."""

    def parameters(self) -> dict[str, Any]:
        """Those that need a gradient or belong to an optimizer, in the model's order."""

    def buffers(self) -> dict[str, Any]: ...

    def gradients(self) -> dict[str, Any]:
        """Those that the parameters hold now. MindSpore's hold none."""

    def state(self) -> dict[tuple[str, str], Any]:
        """The optimizers' tensors, by the parameter's name, if they belong to one, and their own."""

    def settings(self) -> dict[str, dict[str, Any]]:
        """Of each optimizer, by its name: the learning rate and the like, as JSON can hold them."""

    def updates(self, before: Callable[[dict[str, Any]], None]) -> AbstractContextManager[object]:
        """Call ``before`` with the gradients whenever an optimizer is about to take them."""

    def listening(self, listener: Listener, *, only_named: bool) -> AbstractContextManager[object]:
        """Tell of passes and updates, and take on each optimizer that steps unless ``only_named``."""

    def has_other_optimizer(self, updated: Collection[str]) -> bool:
        """Whether some optimizer holds a parameter that can learn and is not among these."""

    def unseen(self) -> AbstractContextManager[object]:
        """No recorder sees what runs in it."""

    def read(self, value: object) -> Array | None:
        """This rank's part of a tensor, perhaps in its own memory. None for anything else. Use it unseen."""


class Observer(Protocol):
    """Hears of a training run as it goes. No method raises, and no recorder sees what one does."""

    def entered(self, path: str, kind: str, inputs: object, learning: bool) -> None:
        """A module is called. ``learning`` says that gradients are on."""

    def left(self, result: object) -> None:
        """The latest module has returned, or else raised and has no result."""

    def arrived(self, name: str, gradient: Any) -> None:
        """One backward pass's own gradient of a parameter."""

    def accumulated(self, name: str, onto_earlier: bool) -> None:
        """That gradient has been added to what the parameter held."""

    def updating(self, gradients: dict[str, Any]) -> None: ...

    def updated(self, optimizer: str, skipped: bool) -> None:
        """An optimizer has finished, or a loss scaler has left it out."""

    def communicated(self, name: str, tensor: Any) -> None: ...


class Follower(Trainee, Protocol):
    """A trainee that tells what happens to it."""

    may_skip: bool  # gradients that overflow may be thrown away
    scale: float  # of the loss, as far as it is known
    unscaled_by: float  # the scale that the update under way has yet to undo; 0 if it will be skipped

    def modules(self) -> dict[str, str]:
        """The class of each, by its path."""

    def following(
        self, observer: Observer, *, calls: bool, passes: bool, collectives: bool
    ) -> AbstractContextManager[object]: ...

    def optimized(self) -> set[str]:
        """The parameters that belong to an optimizer."""

    def rates(self, names: Collection[str]) -> dict[str, UpdateSettings]:
        """Of those about to be updated, at least. The learning rate is 0 where it says nothing."""

    def floats(self, value: object, slot: str) -> dict[str, Any]:
        """The floating-point tensors in a nest."""

    def version(self, tensor: Any) -> int | None:
        """It changes when an op overwrites the tensor. None if no op will send it a gradient."""

    def on_gradient(self, tensor: Any, hook: Callable[[Any], None]) -> None: ...

    def location(self) -> str:
        """The user's line that is running."""


class Dumped(Protocol):
    """What a stored run only names. Its text is never run as code."""

    def function(self, stem: str, op: str, arguments: dict[str, Any]) -> Callable[..., Any] | None:
        """One of the framework's own ops, by msprobe's name for it if there is one, or else by ours.

        It takes what belongs to the op's constructor out of ``arguments``.
        """

    def constant(self, text: str) -> object:
        """A dtype or the like. Raises LookupError."""

    def tensor(self, array: Array, device: str, gradient: bool) -> object: ...


class Framework(Protocol):
    @property
    def dumped(self) -> Dumped: ...

    def for_good(self, *, deterministic: bool, dropout: bool) -> AbstractContextManager[object]:
        """The same as the options of those names, in watched and unwatched code alike."""

    def seeded(self) -> AbstractContextManager[Callable[[int], None]]:
        """Yields a function that seeds every generator; their states are restored afterwards."""

    def recorder(self, model: object, builder: Builder, sink: Sink, around: Surroundings) -> Recorder: ...

    def trainee(self, model: object, optimizer: object) -> Trainee:
        """``optimizer`` is one, a list of them, or None."""

    def follower(self, model: object, optimizer: object, around: Surroundings) -> Follower: ...

    def connect(self) -> Network | None:
        """None if this process is in no process group."""

    def joined(
        self, rank: int, size: int, folder: Path, backend: str, seconds: float
    ) -> AbstractContextManager[None]:
        """Be one of the ranks that meet in the folder."""

    def backends(self) -> list[str]: ...

    def prepare(
        self,
        model: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        side: Side,
        backward: Cotangents | None,
    ) -> tuple[object, Callable[[Recorder], None]]:
        """A copy of the model on that side, and a function that runs one step of it."""

    def unavailable(self, device: str) -> str | None:
        """Why the device cannot be used."""

    def is_device(self, name: str) -> bool:
        """Whether the name could be a device's, on a machine that had one."""

    def name_of(self, op: object) -> str:
        """What reports call the op."""

    def current(self) -> str | None:
        """The device that ops run on, in a framework whose tensors do not choose that."""

    def on(self, device: str) -> AbstractContextManager[None]:
        """Make it the current one."""

    def array(self, value: object) -> Array | None:
        """None if it is not one of this framework's tensors."""

    def tensor(self, array: Array) -> object: ...

    def dropouts(self, model: object) -> dict[str, float]:
        """The rate of each dropout layer, by its path."""

    def weights(self, model: object) -> list[Weight]:
        """Of a model that ``prepare`` has made."""

    def load(self, model: object, arrays: Mapping[str, Array]) -> None: ...

    def training(self, model: object, mode: bool | None = None) -> bool | None:
        """Whether it was in training mode, before ``mode`` was set. None if it has no modules."""

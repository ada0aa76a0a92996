"""Write a recorded call as torch source code."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import torch

from pytest_msprobe.frameworks import nests
from pytest_msprobe.frameworks.protocol import Baseline
from pytest_msprobe.frameworks.torch import environment, private
from pytest_msprobe.frameworks.torch.capture import arguments
from pytest_msprobe.frameworks.torch.capture.triton_launches import Launch
from pytest_msprobe.frameworks.torch.references import BUILT_IN
from pytest_msprobe.frameworks.torch.replay.snapshot import Layout, Snapshot, view_of
from pytest_msprobe.repro import spelling
from pytest_msprobe.repro.case import Case, NoRepro
from pytest_msprobe.repro.literals import literal
from pytest_msprobe.trace.fingerprint import flatten
from pytest_msprobe.trace.records import Array
from pytest_msprobe.trace.slots import argument_slot, forward_slot, gradient_slot, is_written_slot

_HOMES = ("nn.functional", "", "Tensor", "linalg", "fft", "special", "sparse", "nn.init", "_C._nn", "_VF")
NUMBERS = "tensor.detach().cpu().double().numpy().ravel()"
_COMPLEX = "tensor.detach().cpu().to(torch.cdouble if tensor.is_complex() else float).resolve_conj().numpy()"
_COMPLEX += ".ravel().view(float)"


def write_case(
    snapshot: Snapshot,
    memories: list[Array],
    layouts: Mapping[str, Layout],
    slot: str,
    root: Path,
    baseline: Baseline | None,
) -> Case:
    for key, leaf in nests.leaves(snapshot.arguments, ""):
        if arguments.may_be_private(leaf, snapshot.function.native):
            raise NoRepro(f"its argument {key} is text that may be private, and repros get passed around")
    names = spelling.variables(snapshot.tensors)
    data: dict[str, Array] = {}
    body = _tensor_lines(snapshot, memories, layouts, names, data)
    search = _search(snapshot, list(body), names, data, root, baseline) if baseline else None
    passed = dict(names)
    for written in snapshot.written:  # autograd forbids writing to a leaf
        base = f"base.{written}"
        copy = f"{names[written]}_written"
        if base in snapshot.needs_grad:
            view = layouts[written]
            passed[base] = f"{names[base]}_written"
            body.append(f"{passed[base]} = {names[base]}.clone()")
            offset = view.offset - layouts[base].offset
            body.append(f"{copy} = {passed[base]}.as_strided({view.shape}, {view.stride}, {offset})")
            passed[written] = copy
        elif written in snapshot.needs_grad:
            body.append(f"{copy} = {names[written]}.clone()")
            passed[written] = copy
    passed |= {alias: passed[first] for alias, first in snapshot.same.items()}
    called, imports, search_path = callee(snapshot.func, snapshot.function.native, root)
    listed = ", ".join(
        spelling.argument(key, source(value, key, passed, data)) for key, value in snapshot.arguments.items()
    )
    body += [f"import {module}" for module in imports]
    calls = _state_lines(snapshot, data, f"result = {called}({listed})")

    def output(name: str) -> str:
        if is_written_slot(name):
            argument = argument_slot(name)
            return passed.get(f"base.{argument}", passed[argument]) if snapshot.backward else passed[argument]
        return "result" + "".join(
            f"[{part if part.isdigit() else repr(part)}]" for part in name.split(".")[1:]
        )

    if snapshot.backward:
        roots, grads = (
            ", ".join(parts)
            for parts in (
                map(output, snapshot.backward),
                (names[gradient_slot(s)] for s in snapshot.backward),
            )
        )
        calls.append(f"[gradient] = torch.autograd.grad([{roots}], [{names[forward_slot(slot)]}], [{grads}])")
    body += spelling.within(snapshot.switches, calls)
    before = None
    if (
        (stray := argument_slot(slot)) in snapshot.strays
        and is_written_slot(slot)
        and not snapshot.backward
        and not isinstance(snapshot.func, Launch)  # which cannot declare what it writes
    ):
        before = flatten(view_of(memories, layouts[stray]))
    any_complex = any(layout.dtype.startswith("complex") for layout in layouts.values()) or re.search(
        "fft|complex|polar|[._]eig|stft", called
    )
    return Case(
        [
            "import torch",
            *["import torch_npu"] * (snapshot.device.type == "npu"),
            "from safetensors.torch import load_file",
        ],
        body,
        "gradient" if snapshot.backward else output(slot),
        _COMPLEX if any_complex else NUMBERS,
        data,
        before,
        search_path,
        search,
        varies=not snapshot.function.raw,
    )


def _search(
    snapshot: Snapshot,
    lines: list[str],
    names: Mapping[str, str],
    data: dict[str, Array],
    root: Path,
    baseline: Baseline,
) -> list[str] | None:
    """The call as the example of a search by ``msprobe.fuzz``, or None if that search could prove nothing."""
    reference = baseline.references.get(snapshot.function.name)
    built_in = snapshot.function.name in BUILT_IN and not snapshot.function.foreign
    if not (reference or snapshot.function.native or built_in):
        return None  # The search could find the fault, but might compare nothing once the kernel is right.
    passed = {slot: names[snapshot.same.get(slot, slot)] for slot in names}
    called, imports, search_path = callee(snapshot.func, snapshot.function.native, root)
    args, kwargs = nests.split({k: source(v, k, passed, data) for k, v in snapshot.arguments.items()})
    listed = [called, *args]
    if kwargs:
        listed.append(f"kwargs={{{', '.join(f'{key!r}: {text}' for key, text in kwargs.items())}}}")
    if baseline.device != "cpu":
        listed.append(f"baseline={baseline.device!r}")
    if reference:
        try:
            spelled, more, elsewhere = callee(reference, False, root)
        except NoRepro:
            return None
        if elsewhere not in (None, search_path):
            return None
        imports = [*imports, *more]
        listed = [*listed, f"reference={spelled}"]
    lines += [f"import {module}" for module in dict.fromkeys(imports)]
    call = f"msprobe.fuzz({', '.join(listed)})"
    return lines + spelling.within(snapshot.switches, _state_lines(snapshot, data, call))


def _tensor_lines(
    snapshot: Snapshot,
    memories: list[Array],
    layouts: Mapping[str, Layout],
    names: Mapping[str, str],
    data: dict[str, Array],
) -> list[str]:
    own = {slot: layout for slot, layout in layouts.items() if slot not in snapshot.same}
    users = Counter(layout.memory for layout in own.values())
    lines = []
    for slot, layout in own.items():
        key = names[slot] if users[layout.memory] == 1 else f"shared{layout.memory}"
        memory = memories[layout.memory]
        pairs = layout.dtype.startswith("complex")
        text = (
            f"data[{key!r}]{f'.view(torch.{layout.dtype})' if pairs else ''}.to({layout.device!r}, copy=True)"
        )
        if users[layout.memory] > 1:
            lines += [] if key in data else [f"{key} = {text}"]
            text = key
        data[key] = flatten(memory)
        text += f".as_strided({layout.shape}, {layout.stride}, {layout.offset})"
        if layout.format is not None:
            lines.append("torch.npu.config.allow_internal_format = True")
            text = f"torch_npu.npu_format_cast({text}, {layout.format})"
        text += ".conj()" * layout.conj + "._neg_view()" * layout.neg
        lines.append(f"{names[slot]} = {text}{'.data.requires_grad_()' * (slot in snapshot.needs_grad)}")
    return lines


def _state_lines(snapshot: Snapshot, data: dict[str, Array], call: str) -> list[str]:
    device = snapshot.device.type
    lines = list(environment.precision_switches(snapshot.function.name, device))
    if torch.are_deterministic_algorithms_enabled():
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        lines.append(f"torch.use_deterministic_algorithms(True, warn_only={warn_only})")
    if snapshot.generator is not None:
        data["generator"] = snapshot.generator.numpy()
        lines.append(
            f"torch{'' if device == 'cpu' else f'.{device}'}.set_rng_state(data['generator'].clone())"
        )
    contexts = ["torch.no_grad()"] if snapshot.needs_grad and not snapshot.grad_enabled else []
    contexts += [f"torch.autocast({device!r}, torch.{snapshot.autocast})"] if snapshot.autocast else []
    return lines + spelling.within(contexts, [call])


def source(value: Any, slot: str, names: Mapping[str, str], data: dict[str, Array]) -> str:
    """Return an expression for an argument. The state of any generator in it is added to ``data``."""

    def torch_literal(leaf: Any, leaf_slot: str) -> str | None:
        if isinstance(leaf, torch.Generator):
            key = f"generator{leaf_slot}"
            data[key] = leaf.get_state().numpy()
            return f"torch.Generator({str(leaf.device)!r}).set_state(data[{key!r}].clone())"
        if isinstance(leaf, torch.device):
            return f"torch.device({str(leaf)!r})"
        return str(leaf) if isinstance(leaf, arguments.CONSTANTS) else None

    return literal(value, slot, names, torch_literal)


def _find(owner: object, path: str) -> Any:
    return reduce(lambda found, name: getattr(found, name, None), filter(None, path.split(".")), owner)


def callee(func: Any, native: bool, root: Path) -> tuple[str, list[str], Path | None]:
    """How to spell the function, what to import for it, and from where."""
    if isinstance(func, Launch):
        return func.spell(root)
    name = getattr(func, "__name__", "")
    if isinstance(func, private.OpOverload | private.OpPacket):
        qualified = "::".join(str(func).split(".")[:2])  # without the overload, which a packet lacks
        definition = private.probe("torch._library.custom_ops:OPDEFS", {}).get(qualified)
        home = getattr(getattr(definition, "_init_fn", None), "__module__", None)
        return f"torch.ops.{func}", *(spelling.importing(home, root) if home else ([], None))
    if name == "__get__":
        return f"torch.Tensor.{func.__self__.__name__}.__get__", [], None
    for home in _HOMES if native else ():
        for candidate in (name, name.removeprefix(f"{home}_"), f"__{name}__"):
            if _find(torch, f"{home}.{candidate}") == func:
                return ".".join(filter(None, ("torch", home, candidate))), [], None
    if native and (public := torch.overrides.resolve_name(func)):
        return public, [], None
    return spelling.imported(func, root)

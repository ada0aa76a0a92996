"""Give a repro its backend and its custom ops: by an import if there is one, or else as their source."""

from __future__ import annotations

import ast
import linecache
import re
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from pytest_msprobe.frameworks.torch import private
from pytest_msprobe.frameworks.torch.capture import arguments
from pytest_msprobe.frameworks.torch.replay import source_code
from pytest_msprobe.repro import spelling
from pytest_msprobe.repro.case import NoRepro

_TORCHS_OWN = re.compile(r"aten|prims?|profiler|mkldnn|quantized|_?c10d.*|fsdp|inductor")
CustomOp: Any = private.custom_op_class()
_MOST_COPIES = 40  # the most functions whose source one repro may copy
_Code = ast.FunctionDef | ast.Lambda


def is_custom_op(function: object) -> bool:
    """Whether this is a dispatcher op from outside torch's own namespaces."""
    is_op = isinstance(function, private.OpOverload | private.OpPacket)
    return is_op and not _TORCHS_OWN.fullmatch(str(function).partition(".")[0])


class Definitions:
    """Collects the imports and definitions that a repro needs in order to name some Python objects.

    ``lines`` has to run before any expression that ``spell`` has returned. ``search_path`` is the folder
    that those imports need on ``sys.path``.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._copies = 0
        self._spelled: dict[int, tuple[object, str]] = {}
        self.lines: list[str] = []
        self.search_path: Path | None = None

    def spell(self, value: Any) -> str:
        """Return an expression for the value, adding what it needs to ``lines``. Raises NoRepro."""
        if id(value) not in self._spelled:
            self._spelled[id(value)] = value, self._choose_spelling(value)
        return self._spelled[id(value)][1]

    def _choose_spelling(self, value: Any) -> str:
        """Choose how to write a value: as an op, an import, a copy of its source, or a literal."""
        if isinstance(value, private.OpOverload | private.OpPacket):
            return self._spell_dispatcher_op(value)
        if isinstance(value, CustomOp):
            return self.spell(private.dispatched_op(value))
        if isinstance(value, ModuleType):
            name = value.__name__
            return name if name.startswith("torch.ops") else self._add_import(name)
        if callable(value) and (variable := self._importable_name(value)):
            return variable
        if isinstance(value, FunctionType):
            return self._copy_function_source(value)
        if isinstance(value, partial):
            given = [*map(self.spell, (value.func, *value.args)), f"**{self.spell(value.keywords)}"]
            return f"{self._add_import('functools')}.partial({', '.join(given)})"
        if type(value).__name__ == "AotAutograd":
            return f"{self.spell(type(value))}(**{self.spell(value.kwargs)})"
        if type(value) is dict:
            return f"{{{', '.join(f'{self._spell_key(k)}: {self.spell(v)}' for k, v in value.items())}}}"
        if type(value) in (list, tuple, set):
            return f"{type(value).__name__}([{', '.join(map(self.spell, value))}])"
        if arguments.may_be_private(value, False):
            raise NoRepro("its code uses text that may be private, and repros get passed around")
        try:
            return (
                source_code.function_source(value, True, self._root)[0]
                if _is_builtin(value)
                else _spell_constant(value)
            )
        except NoRepro:
            raise NoRepro(
                f"it needs a {type(value).__name__} that can be neither imported nor written down; "
                "define the backend or the op at the top of a module"
            ) from None

    def _spell_key(self, key: object) -> str:
        return repr(key) if type(key) is str and key.isidentifier() else self.spell(key)

    def _add_import(self, module: str) -> str:
        """Add an import of the module, and return its name. Raises NoRepro."""
        if not self._can_import(module):
            raise NoRepro(f"it needs {module}, which a file of its own cannot import")
        path = spelling.module_imports(module, self._root)[1]
        if path and self.search_path not in (None, path):
            raise NoRepro("it needs modules from several folders")
        self.search_path = self.search_path or path
        line = f"import {module}"
        if module != "torch" and line not in self.lines:
            self.lines.append(line)
        return module

    def _can_import(self, module: str) -> bool:
        """Whether a repro in a file of its own would get this module by its name.

        The conftest.py at the root is loaded before a repro, and so takes the name ``conftest``.
        """
        first = self._root / "conftest.py"
        if module == "conftest" and first.exists():
            return _module_file_path(sys.modules.get(module)) == str(first)
        return (
            module in sys.modules and module != "__main__" and all(map(str.isidentifier, module.split(".")))
        )

    def _importable_name(self, value: object) -> str | None:
        """Find a variable that holds the value, in its own module or in one of the project's."""
        home = getattr(value, "__module__", None)
        for name, module in sorted(sys.modules.items(), key=lambda item: item[0] != home):
            file = _module_file_path(module)
            if (name == home or (file and "site-packages" not in file)) and self._can_import(name):
                for key, held in list(vars(module).items()):
                    if held is value and key.isidentifier() and not _is_builtin(value):
                        return f"{self._add_import(name)}.{key}"
        return None

    def _copy_function_source(self, function: FunctionType) -> str:
        """Copy a function's source into the repro, and return the copy's name.

        It is put inside another function, whose arguments stand for its globals and its closure.
        """
        self._copies += 1
        if self._copies > _MOST_COPIES:
            raise NoRepro("it needs too much code that cannot be imported")
        code = function.__code__
        name = f"copied{self._copies}"
        tree = _syntax_tree(function.__code__)
        used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        outer_values = {
            key: function.__globals__[key] for key in _names_used(code) if key in function.__globals__
        }
        try:
            cells = [cell.cell_contents for cell in function.__closure__ or ()]
        except ValueError:
            raise NoRepro("its code uses a variable that has no value yet") from None
        outer_values |= dict(zip(code.co_freevars, cells, strict=True))
        own = code.co_name if isinstance(tree, ast.FunctionDef) else ""
        given = {
            key: self.spell(value)
            for key, value in outer_values.items()
            if key in used and not (key == own and value is function)
        }
        body = [*ast.unparse(tree).splitlines(), f"return {own}"] if own else [f"return {ast.unparse(tree)}"]
        defaults = {key: getattr(function, key) for key in ("__defaults__", "__kwdefaults__")}
        settings = [f"{name}.{key} = {self.spell(value)}" for key, value in defaults.items() if value]
        self.lines += [
            f"def {name}({', '.join(given)}):  # a copy: mend it here too",
            *(f"    {line}" for line in body),
            f"{name} = {name}({', '.join(given.values())})",
            *settings,
        ]
        return name

    def _spell_dispatcher_op(self, op: Any) -> str:
        """Return an expression for a dispatcher op. A custom one is imported, or else defined again."""
        if not is_custom_op(op):
            return f"torch.ops.{op}"
        overload = op if isinstance(op, private.OpOverload) else getattr(op, op.overloads()[0])
        qualified = private.overload_name(overload)
        definition = private.custom_op_functions(qualified)
        if definition is None:
            self._import_registration(qualified)
            return f"torch.ops.{op}"
        body = definition.kernel
        if "<locals>" not in body.__qualname__ and self._can_import(body.__module__):
            self._add_import(body.__module__)
            return f"torch.ops.{op}"
        if definition.has_device_kernels:
            raise NoRepro("the op has kernels for single devices, and cannot be imported")
        # The copy gets another name, or it would replace the test's own op.
        schema = private.schema_of(overload)
        kernel = self.spell(body)
        name = f"{qualified.replace('::', '_')}_op"
        written = [arg.name for arg in schema.arguments if arg.alias_info and arg.alias_info.is_write]
        settings = f"mutates_args={written}, schema={'(' + str(schema).partition('(')[2]!r}"
        self.lines.append(f"{name} = torch.library.custom_op('repro::{name}', {kernel}, {settings})")
        self._spelled[id(overload)] = overload, name  # its backward may call it
        if definition.fake is not None:
            fake = self.spell(definition.fake)
            self.lines.append(f"{name}.register_fake({fake})")
        if definition.backward is not None:
            backward = self.spell(definition.backward)
            setup = self.spell(definition.setup_context)
            self.lines.append(f"{name}.register_autograd({backward}, setup_context={setup})")
        return name

    def _import_registration(self, name: str) -> None:
        """Import the module that registers an op, found from the line that the dispatcher keeps."""
        places = re.findall(r"registered at (.+?):(\d+)", private.registrations(name))
        if not places or not places[0][0].endswith(".py"):
            return  # a C++ extension registers it, and we cannot tell which import loads that
        modules = {_module_file_path(module): key for key, module in list(sys.modules.items())}
        for file, line in places:
            if file in modules and not Path(file).is_relative_to(Path(torch.__file__).parent):
                spans = [(code.lineno, code.end_lineno or 0) for code in _functions_in(file)]
                if "site-packages" in file or not any(start < int(line) <= end for start, end in spans):
                    self._add_import(modules[file])
                    return
        raise NoRepro("no import registers the op; define it at the top of a module")


def _module_file_path(module: object) -> str:
    return str(getattr(module, "__dict__", {}).get("__file__") or "")


def _is_builtin(value: object) -> bool:
    """Whether this is one of torch's own functions or tensor methods that are written in C++."""
    return type(value).__name__ in ("builtin_function_or_method", "method_descriptor") and bool(
        torch.overrides.resolve_name(value)
    )


def _spell_constant(value: object) -> str:
    if isinstance(value, torch.Generator):
        raise NoRepro
    return source_code.argument_source(value, "", {}, {})


def _names_used(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names in some code, and in the functions nested in it."""
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names_used(inner)


def _functions_in(file: str) -> list[_Code]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return []
    return [node for node in ast.walk(tree) if isinstance(node, _Code)]


def _syntax_tree(code: CodeType) -> _Code:
    """Find a function's definition in its file. Raises NoRepro unless exactly one fits.

    Decorators, annotations and defaults are removed, since they were evaluated when it was defined.
    """

    def matches_code_object(node: _Code) -> bool:
        first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
        taken = tuple(arg.arg for arg in (*node.args.posonlyargs, *node.args.args))
        here = first, getattr(node, "name", "<lambda>"), taken
        return here == (code.co_firstlineno, code.co_name, code.co_varnames[: code.co_argcount])

    found = list(filter(matches_code_object, _functions_in(code.co_filename)))
    if len(found) != 1:
        raise NoRepro("it needs a function that cannot be imported, and whose source cannot be told")
    [tree] = found
    tree.args.defaults = []
    tree.args.kw_defaults = [None] * len(tree.args.kwonlyargs)
    for node in ast.walk(tree.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    if isinstance(tree, ast.FunctionDef):
        tree.decorator_list = []
        tree.returns = None
    return tree

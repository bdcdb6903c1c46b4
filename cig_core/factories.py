"""Finds a user's code, runs a factory, and looks into what it makes."""

import dis
import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from numbers import Number
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cig_core.credentials import redact
from cig_core.digests import digest, file_digest, module_digest, tensor_digest
from cig_core.errors import InputError, OutOfTime, PictureError, QueryError, RunError, did_you_mean
from cig_core.objects import is_object, object_at

PLUGIN_PREFIX = "cig_audit_plugin_"  # of the modules that are made of users' files
_OUR_NAMES = ("attacks", "certify", "reports")
_PLACES = ("__module__", "__file__", "__firstlineno__")  # code is the same wherever it lies
_SEARCH_DEPTH = 4


def make(spec: str) -> tuple[Any, str]:
    """What the factory at `spec` returns, or the object that was given in its place, and a digest of its code."""
    with _loading(spec):
        found, file = _find(spec)
        is_factory = not is_object(spec) or isinstance(found, type | FunctionType | MethodType | partial)
        made = found() if is_factory else found
    if file is not None:
        return made, digest(spec.rpartition(":")[2], file_digest(file))
    methods = (inspect.unwrap(each) for each in vars(type(made)).values() if isinstance(each, FunctionType))
    return made, digest([_instructions(method.__code__) for method in methods])


@dataclass(frozen=True)
class UsersFunction:
    """A user's bound or attack. A fault in it stops the run, since every query would meet it."""

    kind: str  # for messages
    name: str
    digest: str
    function: Callable[..., Any]

    @classmethod
    def load(cls, kind: str, spec: str) -> "UsersFunction":
        with _loading(spec):
            function, _ = _find(spec)
        name = spec.rpartition(":")[2]
        if not (callable(function) and name.isidentifier()):
            raise InputError(f"your {kind} must be a function with a name, as def makes one; {name} is not")
        return cls(kind, name, _function_digest(function), function)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            return self.function(*arguments, **keywords)
        except (OutOfTime, QueryError, torch.OutOfMemoryError):  # from our loss, which an attack calls
            raise
        except (Exception, SystemExit) as error:
            raise InputError(f"your {self.kind} {self.name} raised {describe(error)}") from error


def _find(spec: str) -> tuple[Any, Path | None]:
    """What "file.py:name", "package.module:name" or an object's name means, and its file. A notebook has none."""
    if is_object(spec):
        return object_at(spec), None
    source, _, name = spec.rpartition(":")
    if not source or not name.isidentifier():
        raise InputError(f'"{spec}" should be path/to/file.py:name or package.module:name')
    if source.endswith(".py") and not Path(source).is_file():
        raise InputError(f"{source}: no such file")
    module = _import_file(Path(source).resolve()) if source.endswith(".py") else _import_module(source)
    if not callable(getattr(module, name, None)):
        raise InputError(f'{source} has no function "{name}"{did_you_mean(name, vars(module))}')
    file = Path(getattr(module, "__file__", None) or "")
    return getattr(module, name), file if file.is_file() else None


@contextmanager
def _loading(spec: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        source = spec.rpartition(":")[0]
        folder = Path(source).parent if source.endswith(".py") else Path()
        shadowed = [str(path) for own in _OUR_NAMES if (path := folder / f"{own}.py").is_file()]
        hint = f"; note that {', '.join(shadowed)} has the name of one of cig-audit's packages" if shadowed else ""
        raise InputError(f"{spec} failed: {describe(error)}{hint}") from error


def _function_digest(function: Callable[..., Any]) -> str:
    """Of its instructions, and of the constants, dicts, arrays and functions of its module that it uses.

    Lists and sets are left out: a function that keeps a log would otherwise change with every call.
    """
    module = getattr(function, "func", function).__module__
    seen: dict[int, Any] = {}

    def described(value: Any) -> Any:
        if isinstance(value, Number | str):
            return repr(value)
        if isinstance(value, tuple):
            return [described(each) for each in value]
        if id(value) in seen:
            return None
        seen[id(value)] = value
        if isinstance(value, dict):
            return described(tuple(item for item in value.items() if item[0] not in _PLACES))
        if isinstance(value, nn.Module | Tensor | np.ndarray):
            return None if getattr(value, "size", 1) == 0 else holdings_digest(value)
        if isinstance(value, partial):
            return described((value.func, value.args, value.keywords))
        if value is None or getattr(value, "__module__", "") != module:
            return None
        if isinstance(value, MethodType):
            return described((value.__func__, value.__self__))
        if not isinstance(value := inspect.unwrap(value), FunctionType):  # a class, or an instance of one
            return described((type(value), dict(getattr(value, "__dict__", {}))))
        cells = tuple(cell.cell_contents for cell in value.__closure__ or ())
        used = tuple(value.__globals__.get(name) for name in _global_names(value.__code__))
        return _instructions(value.__code__), described((value.__defaults__, value.__kwdefaults__, cells, used))

    return digest(described(function))


def _global_names(code: CodeType) -> list[str]:
    own = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    inner = [name for each in code.co_consts if isinstance(each, CodeType) for name in _global_names(each)]
    return [name for name in own + inner if name not in _PLACES]


def _instructions(code: CodeType) -> list[Any]:
    """Without its file and line numbers, which differ each time that a notebook's cell is run."""

    def constant(value: Any) -> Any:
        if isinstance(value, CodeType):
            return _instructions(value)
        return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)

    return [code.co_code.hex(), code.co_names, [constant(each) for each in code.co_consts]]


def _import_file(path: Path) -> ModuleType:
    """By path and under a name of ours, so that a file called attacks.py neither hides our package nor is hidden."""
    name = PLUGIN_PREFIX + digest(path)[:12]
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last: its neighbours can be imported, and shadow nothing
    exec(compile(path.read_bytes(), path, "exec"), vars(module))  # not through .pyc files, which can be stale
    return module


def _import_module(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    return importlib.import_module(name)


@contextmanager
def users_code(what: str, spec: str) -> Iterator[None]:
    """Around a call of a plug-in. Its exception costs a vote or a query; its attempt to exit breaks off the run."""
    try:
        yield
    except (torch.OutOfMemoryError, InputError, KeyboardInterrupt):
        raise
    except Exception as error:
        raise PictureError(f"{what} raised {describe(error)}") from error
    except BaseException as error:
        raise RunError(f"{what} {spec} ended the run with {describe(error)}. The same command resumes it") from error


def describe(error: BaseException) -> str:
    """A user's exception in one line that is safe to store."""
    place = traceback.extract_tb(error.__traceback__)[-1]
    return redact(f"{type(error).__name__}: {error} ({Path(place.filename).name}, line {place.lineno})")


def holdings(value: Any) -> list[nn.Module | Tensor | np.ndarray]:
    """The networks and arrays that an object holds in its attributes, as far as they can be seen."""
    found: list[nn.Module | Tensor | np.ndarray] = []
    seen: set[int] = set()

    def visit(item: Any, depth: int) -> None:
        if id(item) in seen or isinstance(item, type | ModuleType | str | bytes):
            return
        seen.add(id(item))
        if isinstance(item, nn.Module | Tensor | np.ndarray):
            found.append(item)
        elif depth:
            members = item if isinstance(item, dict) else getattr(item, "__dict__", {})
            for member in item if isinstance(item, list | tuple) else members.values():
                visit(member, depth - 1)

    visit(value, _SEARCH_DEPTH)
    return found


def holdings_digest(value: Any) -> list[str]:
    return [
        module_digest(item) if isinstance(item, nn.Module) else tensor_digest(torch.as_tensor(item))
        for item in holdings(value)
        if not isinstance(item, np.ndarray) or item.dtype.kind in "fiub"
    ]


def require_eval_mode(value: Any, name: str) -> None:
    """Only layers that act differently in training count: a bare Linear that nobody called eval() on is harmless."""
    for module in (layer for item in holdings(value) if isinstance(item, nn.Module) for layer in item.modules()):
        kind = type(module).__name__
        sensitive = "BatchNorm" in kind or (kind.startswith("Drop") and getattr(module, "p", 1) != 0)
        if module.training and sensitive:
            raise InputError(f"{name} has a {kind} layer in training mode; call .eval() on the model")

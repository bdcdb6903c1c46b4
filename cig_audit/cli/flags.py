"""Makes a command's flags from a settings class, so that flags, audit.toml and --help cannot drift apart."""

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo
from typer.core import TyperCommand

from cig_audit.settings import options_of
from cig_core.errors import InputError, RunError
from cig_core.options import role

Command = TypeVar("Command", bound=Callable[..., Any])

_HELP_ALL = "--help-all"
FAILED, BAD_INPUT, BROKEN = 1, 2, 3


def with_flags(
    kind: type[BaseModel], only: Collection[str] | None = None, show_defaults: bool = True, first: Sequence[str] = ()
) -> Callable[[Command], Command]:
    """The command gets each field in its **flags, as None where it was not given.

    --help shows only those `first`, if there are any, and --help-all the others too, by task.
    """

    def decorate(command: Command) -> Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
        fields = options_of(kind)
        added = [_parameter(name, fields[name], show_defaults, None) for name in first]
        heading = None
        for name, field in fields.items():
            heading = role(field).heading or heading
            if name not in first and (only is None or name in only):
                added.append(_parameter(name, field, show_defaults, heading, hidden=bool(first)))
        command.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *added)}
        return command

    return decorate


def _parameter(
    name: str, field: FieldInfo, show_default: bool, title: str | None, hidden: bool = False
) -> inspect.Parameter:
    kind, several = _unwrapped(field.annotation)
    text, flag = field.description or "", "--" + name.replace("_", "-")
    if inspect.isclass(kind) and issubclass(kind, BaseModel):  # a table, which the flag gives in a file
        kind = Path
    if get_origin(kind) is Literal:
        text, kind = f"{text} One of: {', '.join(get_args(kind))}.", str
    if show_default and not field.is_required() and kind is not bool and field.default not in (None, ()):
        text += f" Default: {', '.join(map(str, field.default)) if several else field.default}."
    if several:
        text += " May be repeated."
    option = typer.Option(
        f"{flag}/--no-{flag[2:]}" if kind is bool else flag,
        help=text,
        metavar=None if kind is bool else {Path: "PATH", int: "N", float: "X"}.get(kind, "NAME"),
        rich_help_panel=title,
        hidden=hidden,
        show_default=False,
    )
    kind = str if kind is Path else kind  # Path would turn an empty value into "."
    annotation = Annotated[(list[kind] if several else kind) | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _unwrapped(annotation: Any) -> tuple[Any, bool]:
    """The type of one value, and whether the field holds several."""
    origin = get_origin(annotation)
    if origin in (Union, UnionType, Annotated, tuple):
        inner, several = _unwrapped(next(each for each in get_args(annotation) if each is not NoneType))
        return inner, several or origin is tuple
    return annotation, False


class StrictCommand(TyperCommand):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if hidden := sum(getattr(parameter, "hidden", False) for parameter in self.params):
            self.epilog = f"{_HELP_ALL} shows the {hidden} other options too, by task."

    def _unhidden(self) -> TyperCommand:
        command = copy(self)
        command.epilog = None
        command.params = [copy(parameter) for parameter in self.params]
        for parameter in command.params:
            vars(parameter)["hidden"] = False
        return command

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if _HELP_ALL in args:
            ctx.command = self._unhidden()
            typer.echo(ctx.get_help())
            ctx.exit()
        values, _, given = self.make_parser(ctx).parse_args(list(args))
        if "help" in values:
            return super().parse_args(ctx, args)
        for parameter, times in Counter(given).items():
            name, value = " or ".join([*parameter.opts, *parameter.secondary_opts]), values.get(parameter.name or "")
            if times > 1 and not parameter.multiple:
                raise InputError(f"{name} is given {times} times, but takes one value")
            texts = value if isinstance(value, list | tuple) else [value]
            if self._takes_a_path(parameter.name) and any(isinstance(text, str) and not text.strip() for text in texts):
                # As an unset shell variable leaves it. It would mean the current folder.
                raise InputError(f'{name} is empty; give a path, or "." for the current folder')
        return super().parse_args(ctx, args)

    def _takes_a_path(self, name: str | None) -> bool:
        assert self.callback is not None and name is not None
        return "pathlib" in str(inspect.signature(self.callback).parameters[name].annotation)


@contextmanager
def resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt as error:
        raise RunError("interrupted. What was finished is saved, and the same command resumes") from error

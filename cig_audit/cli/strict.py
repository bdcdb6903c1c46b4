"""Refuses command lines that would otherwise be read, in silence, as something that the user did not mean."""

import inspect
from collections import Counter
from typing import Any

from typer.core import TyperCommand

from cig_core.errors import InputError


class StrictCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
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

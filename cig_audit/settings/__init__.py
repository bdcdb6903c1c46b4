"""Settings, from flags and audit.toml. They are held in small groups, though their flags and keys are flat."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, SerializerFunctionWrapHandler, ValidationError, model_serializer, model_validator
from pydantic.fields import FieldInfo

from cig_core.errors import InputError
from cig_core.options import Options


class Grouped(Options):
    """Each field is a group of options. No two have an option of the same name, so it is read and dumped flat."""

    @classmethod
    def groups(cls) -> dict[str, Any]:
        return {name: field.annotation for name, field in cls.model_fields.items()}

    @model_validator(mode="before")
    @classmethod
    def _from_flat(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: {key: value for key, value in values.items() if key in group.model_fields}
            for name, group in cls.groups().items()
        }

    @model_serializer(mode="wrap")
    def _to_flat(self, by_group: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for group in by_group(self).values() for key, value in group.items()}

    def given(self, mode: str = "python") -> dict[str, Any]:
        """Without what was left to its default."""
        return self.model_dump(mode=mode, exclude_unset=True)

    def changed(self, **values: Any) -> Self:
        """A copy with other values, by their flat keys. It is checked like any other."""
        assert values.keys() <= options_of(type(self)).keys()
        try:
            return self.model_validate(self.given() | values)
        except ValidationError as error:
            raise InputError(error.errors()[0]["msg"].removeprefix("Value error, ")) from error


def options_of(*kinds: type[BaseModel]) -> dict[str, FieldInfo]:
    """Every option, by its flat key."""
    found: dict[str, FieldInfo] = {}
    for kind in kinds:
        found |= options_of(*kind.groups().values()) if issubclass(kind, Grouped) else kind.model_fields
    return found

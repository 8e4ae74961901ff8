"""The base of every typed, frozen group of settings."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from uavkernels.errors import InputError

# For a tuple that may be given as its one item.
OneOrMore = BeforeValidator(lambda items: items if isinstance(items, (tuple, list)) else (items,))


def _as_pair(size: object) -> object:
    return size if isinstance(size, (tuple, list)) else (size, size)


_Side = Annotated[int, Field(ge=64, le=8192)]
InputSize = Annotated[tuple[_Side, _Side], BeforeValidator(_as_pair)]  # Height and width.


def first_problem(error: ValidationError) -> str:
    """A validation error as one line: where, and what."""
    problem = error.errors()[0]
    place = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    return f"{place.lstrip('.')}: {message}" if place else message


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def replace(self, **changes: Any) -> Self:
        """A checked copy with some fields changed."""
        _check_names(changes, list(type(self).model_fields))
        try:
            return self.model_validate({**self.model_dump(), **changes})
        except ValidationError as error:
            raise InputError(first_problem(error)) from None


def _check_names(options: Mapping[str, Any], known: list[str]) -> None:
    if unknown := [name for name in options if name not in known]:
        raise InputError(f"there is no option {unknown[0]!r}; the options are {', '.join(known)}")


def apply_options(options: Mapping[str, Any], *groups: Settings) -> list[Any]:
    """The groups, each changed by the options that name its fields."""
    _check_names(options, [name for group in groups for name in type(group).model_fields])
    return [
        group.replace(
            **{name: options[name] for name in type(group).model_fields if name in options}
        )
        for group in groups
    ]

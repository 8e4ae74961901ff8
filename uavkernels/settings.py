"""The base of every typed, frozen group of settings."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from uavkernels.errors import InputError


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
        fields = type(self).model_fields
        for name in changes.keys() - fields.keys():
            raise InputError(f"there is no option {name!r}; the options are {', '.join(fields)}")
        try:
            return self.model_validate({**self.model_dump(), **changes})
        except ValidationError as error:
            raise InputError(first_problem(error)) from None

"""The versioned JSON that describes a stored file, and the one place where it is migrated."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import ValidationError

from uavkernels.errors import InputError
from uavkernels.settings import Settings, first_problem

VERSION_KEY = "format_version"
# What pydantic calls a field, or a value among fixed choices, that it has never heard of.
_UNKNOWN = ("extra_forbidden", "literal_error", "union_tag_invalid")

Migration = Callable[[dict[str, Any]], dict[str, Any]]


class Header(Settings):
    """Describes a file. A subclass that changes a field's meaning adds a migration."""

    KEY: ClassVar[str]  # Its entry in the file's metadata.
    KIND: ClassVar[str]  # What messages call such a file.
    # The first turns the JSON of version 1 into that of version 2, and so on.
    MIGRATIONS: ClassVar[tuple[Migration, ...]] = ()

    @classmethod
    def version(cls) -> int:
        """Return the format version that this release writes."""
        return 1 + len(cls.MIGRATIONS)

    def to_metadata(self, exclude: set[str] | None = None) -> dict[str, str]:
        """Return the entries that a safetensors or ONNX file stores, less the excluded fields."""
        return {VERSION_KEY: str(self.version()), self.KEY: self.model_dump_json(exclude=exclude)}

    @classmethod
    def from_metadata(cls, path: Path, metadata: Mapping[str, str]) -> Self:
        """Read the entries that `to_metadata` gave in this or any earlier release.

        Args:
            path: The file that they are from, which an error names.
            metadata: The file's entries, with `KEY` among them.

        Returns:
            The header, brought up to this release's version.
        """
        try:
            content = json.loads(metadata[cls.KEY])
        except (ValueError, RecursionError):
            raise InputError(f"{path} has a damaged header: it is not JSON") from None
        return cls.from_content(path, content, metadata.get(VERSION_KEY))

    @classmethod
    def from_content(cls, path: Path, content: Any, version: object) -> Self:
        """Migrate and check parsed JSON of a stated version. Errors name `path`."""
        check_version(path, version, cls.version())
        for migrate in cls.MIGRATIONS[int(str(version)) - 1 :]:
            content = migrate(content)
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise explain(path, error) from None


def check_version(path: Path, found: object, newest: int) -> None:
    """Refuse a file of a version that this release does not know."""
    if str(found) not in map(str, range(1, newest + 1)):
        raise InputError(
            f"{path} has format version {found}, and this release reads up to version {newest}; "
            "upgrade uavkernels"
        )


def explain(path: Path, error: ValidationError) -> InputError:
    """Return the error for a header that does not fit: either it is newer, or it is damaged."""
    for problem in error.errors():
        if problem["type"] in _UNKNOWN:
            place = ".".join(map(str, problem["loc"])) or "family"
            return InputError(
                f"{path} has a setting that this release does not know, in {place}; "
                "upgrade uavkernels"
            )
    return InputError(f"{path} has a damaged header: {first_problem(error)}")

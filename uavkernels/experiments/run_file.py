"""`run.json`: the arguments and options of a run, and a record of how it went."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import ConfigDict, Field, TypeAdapter

from uavkernels.data.formats.text import read_json
from uavkernels.errors import InputError
from uavkernels.released import implied_by_backbone
from uavkernels.settings import OneOrMore, Settings

RUN_FILE, METRICS_FILE = "run.json", "metrics.jsonl"
FORMAT_VERSION = 1

# What a run had for an option that its release did not know. Each new option needs a line.
IMPLIED: dict[str, Any] = {
    "precision": "float32",
    "scene_tile": 0,
    "scene_overlap": 200,
    "background_share": 0.15,
    "accumulate": 1,
    "ranks": 1,
    "zero_pad_stem": False,
    "local": False,
    "balance": True,
    "by_area": False,
    "zoom_range": 1.0,
    "paste": 0.0,
    "paste_turn": 0.0,
    "paste_specks": 0.0,
    "degrade": 0.0,
    "stitch": 0.0,
    "mining_rounds": 0,
    "backbone": None,  # HSF-DETR's. AutoUAVFormer always named its own.
    "resnet_widths": [64, 128, 256, 512],
    "attention_step": 1,
    "gelan": False,
    "input_scale": 1.0,
    "freeze": [],
    "patience": 0,
    "bands": None,
}


def with_implied(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's stored options, with those that its release did not know."""
    return IMPLIED | implied_by_backbone(stored) | dict(stored)


StopReason = Literal["patience", "callback"]
_Paths = Annotated[tuple[str, ...], OneOrMore]


class Replanning(NamedTuple):
    """A moment at which a run with a time limit set its length."""

    after_step: Annotated[int, Field(ge=1)]
    steps: Annotated[int, Field(ge=1)]
    validations: Annotated[int, Field(ge=1)]


class Environment(Settings):
    """What decides a run's rounding, beside its options."""

    model_config = ConfigDict(extra="ignore")

    version: str
    source: str  # A checksum of the package's Python files, which tells checkouts apart.
    torch: str
    device: str
    threads: int


class Record(Settings):
    """What `train` notes about a run, so that a later one can tell what has changed."""

    model_config = ConfigDict(extra="ignore")

    environment: Environment
    folder: str  # Where the file was written.
    model: str  # These four show whether the file's own have been edited.
    seed: int
    minutes: float | None
    steps: int | None = None
    parameters: int
    # These two checksums depend neither on the images' order, nor on which were held out.
    images: str
    labels: str
    weights: str | None = None  # A checksum of the starting weights.
    pacing: tuple[Replanning, ...] = ()
    stopped_by: StopReason | None = None
    stopped_at: int | None = None


class RunFile(Settings):
    """Every other key is an option of the model or the recipe. A user's file needs none of them."""

    model_config = ConfigDict(extra="allow")

    format_version: int = FORMAT_VERSION
    data: _Paths = ()
    format: str | None = None
    class_map: dict[str, str] = Field(default_factory=dict)
    loose: _Paths = ()
    backgrounds: _Paths = ()
    weights: str | None = None
    model: str | None = None
    minutes: float | None = None
    pretrained: bool = False
    seed: int = 0
    compile: bool = False
    # The rest follows from those, and only `train` writes it.
    num_classes: int | None = None
    ranks: int = 1
    labels_checksum: int | None = None
    steps: int | None = Field(default=None, ge=1)
    record: Record | None = None  # Release 0.1.0 wrote none, and named no data.

    @classmethod
    def read(cls, path: Path) -> Self:
        """Return the file's content. An error names the file and the key."""
        content = read_json(path, TypeAdapter(cls), "a run's settings")
        if content.format_version != FORMAT_VERSION:
            raise InputError(
                f"{path} has format version {content.format_version}, and this release reads "
                f"version {FORMAT_VERSION}; upgrade uavkernels"
            )
        return content

    @property
    def options(self) -> dict[str, Any]:
        """Return the options that the file states."""
        return dict(self.model_extra or {})

    @property
    def is_from_a_run(self) -> bool:
        """Return whether `train` wrote it."""
        return self.labels_checksum is not None

    @property
    def is_from_a_search(self) -> bool:
        """Return whether it is of a stage of a search, and so has the search's options too."""
        return self.is_from_a_run and "supernet_epochs" in self.options

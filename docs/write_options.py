"""Writes options.md from the descriptions of the settings' fields. `make format` runs it."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from uavkernels.models import AutoUAVFormerConfig, HSFDETRConfig, Recipe
from uavkernels.models.catalog import PRESETS
from uavkernels.search.settings import search_preset
from uavkernels.settings import Settings

PAGE = Path(__file__).with_name("options.md")
HSF_DETRS = ("hsf-detr", "hsf-detr-nano")
AUTOUAVFORMERS = ("autouavformer", "autouavformer-nano")
INTRODUCTION = """\
<!-- write_options.py writes this page from the descriptions in the code. -->

# Options

Give an option to `train`, `search` or `profile` as `--set NAME=VALUE`, with commas between the
items of a list. In Python it is a keyword argument of `train`, `search` or `create_model`. Each
model's column shows its default.
"""


def as_typed(value: object) -> str:
    """Return a value as a user would type it after --set."""
    if isinstance(value, (list, tuple)):
        return ",".join(map(as_typed, value))
    return str(value).lower() if isinstance(value, bool) or value is None else str(value)


def section(title: str, columns: Mapping[str, Settings], names: Iterable[str]) -> str:
    """Return a table with a row for each named field, and a column for each model's settings."""
    fields = type(next(iter(columns.values()))).model_fields
    defaults = [settings.model_dump(mode="json") for settings in columns.values()]
    rows = [["option", "meaning", *(f"`{model}`" for model in columns)]]
    rows.append(["---"] * len(rows[0]))
    for name in names:
        values = [as_typed(own[name]) for own in defaults]
        rows.append([f"`{name}`", fields[name].description or "", *values])
    return f"## {title}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def page() -> str:
    """Return the whole page."""
    configs = {name: PRESETS[name].config for name in (*HSF_DETRS, *AUTOUAVFORMERS)}
    recipes = {name: PRESETS[name].recipe for name in configs}
    hsf_detr, autouavformer = HSFDETRConfig.model_fields, AutoUAVFormerConfig.model_fields
    shared = [name for name in hsf_detr if name in autouavformer and name != "family"]
    sections = [
        INTRODUCTION,
        section("Training", recipes, Recipe.model_fields),
        section("Every model", configs, shared),
        section(
            "HSF-DETR",
            {name: configs[name] for name in HSF_DETRS},
            [name for name in hsf_detr if name not in autouavformer],
        ),
        section(
            "AutoUAVFormer",
            {name: configs[name] for name in AUTOUAVFORMERS},
            [name for name in autouavformer if name not in hsf_detr],
        ),
    ]
    for place, title in enumerate(("The search's space", "The search")):
        columns = {name: search_preset(name)[place] for name in AUTOUAVFORMERS}
        sections.append(section(title, columns, type(columns["autouavformer"]).model_fields))
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

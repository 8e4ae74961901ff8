"""Sorts runs into groups that differ only by seed, and names the groups."""

import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from uavkernels.experiments.runs import Run, StoredRun


@dataclass(frozen=True)
class Spread:
    """Sums up one figure over the seeds.

    Attributes:
        mean: Its mean.
        deviation: Its sample standard deviation, or None for a single run.
    """

    mean: float
    deviation: float | None


@dataclass(frozen=True)
class RunGroup:
    """Holds the runs that differ only by seed, which are one row of a comparison.

    Attributes:
        name: The options that set it apart, as `--set` takes them.
        data: A name for its data, which groups on other data do not have.
        options: Its value of each option in which any two groups differ.
        parameters: The size of its model, where the runs recorded that.
        ap: The best val AP that training reached.
        ap50: The AP50 of those weights.
        start_ap: The val AP of the starting weights, if every run scored them.
        runs: The runs, by rising seed.
    """

    name: str
    data: str
    options: dict[str, Any]
    parameters: int | None
    ap: Spread
    ap50: Spread
    start_ap: Spread | None
    runs: tuple[Run, ...]


class _Choice(NamedTuple):
    """What the runs of a group have in common."""

    data: str
    options: dict[str, Any]


def group_runs(runs: Sequence[StoredRun]) -> list[RunGroup]:
    """Return the groups in the order of their first runs, but with those on one data together."""
    data_names = _name_data(runs)
    choices: list[_Choice] = []
    members: dict[int, list[StoredRun]] = defaultdict(list)
    by_data = sorted(
        zip(data_names, _name_weights(runs), runs, strict=True),
        key=lambda entry: data_names.index(entry[0]),
    )
    for data, weights, stored in by_data:
        options = stored.options() | {"weights": weights}
        # An option that is None is the same as one that an earlier release did not have.
        choice = _Choice(data, {name: own for name, own in options.items() if own is not None})
        if choice not in choices:
            choices.append(choice)
        members[choices.index(choice)].append(stored)

    all_options = [choice.options for choice in choices]
    varying = varying_options(all_options)
    return [
        _sum_up(
            _name_group(choice.options, all_options),
            choice.data,
            {name: choice.options.get(name) for name in varying},
            members[index],
        )
        for index, choice in enumerate(choices)
    ]


def varying_options(all_options: Sequence[dict[str, Any]]) -> list[str]:
    """Return the names of the options that do not have one value throughout."""
    names = dict.fromkeys(name for options in all_options for name in options)
    first = all_options[0]
    return [name for name in names if any(own.get(name) != first.get(name) for own in all_options)]


def kind_of(options: dict[str, Any]) -> Hashable:
    """Return a group's model, and whether it was searched for."""
    return options.get("model"), options.get("search")


def as_one_line(text: str) -> str:
    """Return a user's text with an escape for each character that would steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _sum_up(name: str, data: str, options: dict[str, Any], members: list[StoredRun]) -> RunGroup:
    runs = tuple(sorted((stored.run for stored in members), key=lambda run: run.seed))
    records = [stored.file.record for stored in members if stored.file.record]
    starts = [run.start_ap for run in runs if run.start_ap is not None]
    return RunGroup(
        name,
        data,
        options,
        records[0].parameters if records else None,
        _spread([run.ap for run in runs]),
        _spread([run.ap50 for run in runs]),
        _spread(starts) if len(starts) == len(runs) else None,
        runs,
    )


def _spread(values: Sequence[float]) -> Spread:
    return Spread(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None)


def _name_group(options: dict[str, Any], all_options: Sequence[dict[str, Any]]) -> str:
    """A model's first group states each option that varies, and its others only what they change.

    Two models differ in dozens of options, for which their names stand. So does a model's search.
    """
    kin = [own for own in all_options if kind_of(own) == kind_of(options)]
    names = varying_options(kin if options == kin[0] else [kin[0], options])
    words = [f"{name}={_as_typed(options.get(name))}" for name in names]
    if options.get("search"):
        words.insert(0, "search=true")
    if len(kin) < len(all_options) or not words:
        words.insert(0, _as_typed(options.get("model")))
    return as_one_line(" ".join(words))


def _as_typed(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(_as_typed, value)) or "none"
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value)


def _name_data(runs: Sequence[StoredRun]) -> list[str]:
    """A record's checksums also cover the pixels. A run without them is placed by its labels."""
    contents = defaultdict(set)
    for stored in runs:
        if record := stored.file.record:
            contents[stored.data_key].add((record.images, record.labels))
    keys, names = [], []
    for stored in runs:
        file, record = stored.file, stored.file.record
        is_ambiguous = len(contents[stored.data_key]) > 1
        content = (record.images, record.labels) if record and is_ambiguous else None
        keys.append((stored.data_key, content))
        parts = [Path(path).name for path in file.data]
        names.append(" + ".join([*parts, *(["backgrounds"] if file.backgrounds else [])]))
    return _name_each_key(keys, names, "unnamed")


def _name_weights(runs: Sequence[StoredRun]) -> list[str | None]:
    """Starting weights are known by their content, as most files are best.safetensors."""
    names = [Path(stored.file.weights or "").name for stored in runs]
    checksums = [stored.file.record and stored.file.record.weights for stored in runs]
    keys = [checksum or name for checksum, name in zip(checksums, names, strict=True)]
    distinct = _name_each_key(keys, names, "")
    return [name if key else None for key, name in zip(keys, distinct, strict=True)]


def _name_each_key(keys: Sequence[Hashable], names: Iterable[str], default: str) -> list[str]:
    """Give equal keys their first name, and number the names that several keys would share."""
    name_of: dict[Hashable, str] = {}
    for key, name in zip(keys, names, strict=True):
        name_of[key] = name_of.get(key) or as_one_line(name)
    name_of = {key: name or default for key, name in name_of.items()}
    counts, seen = Counter(name_of.values()), Counter[str]()
    for key, name in name_of.items():
        seen[name] += 1
        if counts[name] > 1:
            name_of[key] = f"{name} #{seen[name]}"
    return [name_of[key] for key in keys]

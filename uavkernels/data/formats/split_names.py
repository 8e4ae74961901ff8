"""The one rule by which a folder, list, label file or key says which split it stands for."""

import re
from collections.abc import Iterable, Sequence
from enum import IntEnum
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

WHOLE_SET = "all"  # The name of the only split of a set that names none.
REMAINDER = "other"  # The name for what lies outside the splits that a set does name.

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_a-zA-Z]+")
_FILLER = r"dataset|data|set|split|list|images?|imgs?|labels?|annotations?|instances|obj"
_FILLER += r"|files?|ids?|gt|coco"
_SPLIT = re.compile(
    r"(?<![a-z])(train-?val|train(?:ing)?|val(?:id(?:ation)?)?|test(?:-dev|-challenge|ing)?)"
    rf"(?:{_FILLER})?(?![a-z])"
)
_ONLY_FILLERS = re.compile(rf"(?:-|\d|{_FILLER})*")
_YEAR = re.compile(r"(?i)(?:train|val|test)(20\d\d)$")  # train2014 is not train2017.
_SHORT_FORMS = {
    "training": "train",
    "train-val": "trainval",
    "validation": "val",
    "testing": "test",
}
_KINDS = {"valid": "val", "test-dev": "test"}
_LEAST_TO_MOST_HELD_OUT = ("trainval", "train", "val", "test", "test-challenge")


class Certainty(IntEnum):
    """How surely a name means a split."""

    IN_PASSING = 0  # As in train_station.
    AT_THE_END = 1  # As in VisDrone2019-DET-train.
    PLAIN = 2  # As in train, train2017 and obj_train_data.


class Mention(NamedTuple):
    """A split as a name mentions it."""

    split: str  # Such as valid or val2017.
    kind: str  # Such as val.
    certainty: Certainty


@lru_cache(maxsize=4096)
def mention_in(name: str) -> Mention | None:
    """Return the last split that a name mentions, if it mentions one."""
    words = "-".join(_WORD.findall(name)).lower()
    matches = list(_SPLIT.finditer(words))
    if not matches:
        return None
    match = matches[-1]
    before, after = words[: match.start()], words[match.end() :]
    if not _ONLY_FILLERS.fullmatch(after):
        certainty = Certainty.IN_PASSING
    elif not _ONLY_FILLERS.fullmatch(before):
        certainty = Certainty.AT_THE_END
    else:
        certainty = Certainty.PLAIN
    word, year = _SHORT_FORMS.get(match[1], match[1]), _YEAR.search(name)
    return Mention(word + (year[1] if year else ""), _KINDS.get(word, word), certainty)


def split_kind(name: str) -> str | None:
    """Return "train" for `training`, `train2017` or `train_set`, and so on."""
    mention = mention_in(name)
    return mention.kind if mention else None


def is_plain_split(name: str) -> bool:
    """Return whether a name says nothing but which split it is."""
    mention = mention_in(name)
    return mention is not None and mention.certainty == Certainty.PLAIN


def mention_along(names: Iterable[str], least: Certainty = Certainty.IN_PASSING) -> Mention | None:
    """Return the split that the names along a path stand for."""
    mentions = [m for m in map(mention_in, names) if m and m.certainty >= least]
    sure = [mention for mention in mentions if mention.certainty > Certainty.IN_PASSING]
    if sure and sure[0].certainty == Certainty.PLAIN:
        sure = [mention for mention in sure if mention.certainty == Certainty.PLAIN]
    # CVAT calls every export "train", so test/images/train is a test split.
    return max(sure or mentions, key=lambda m: _LEAST_TO_MOST_HELD_OUT.index(m.kind), default=None)


def shared_start(paths: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    """Return the names that all the paths begin with."""
    levels = zip(*set(paths), strict=False)
    return tuple(names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels))


def name_splits(paths: Sequence[tuple[str, ...]], root_name: str) -> list[str | None]:
    """Return the split of each path of names, or None for a path that is in no split.

    What all the paths begin with wraps the whole set, as `root_name` does, so it counts last.
    """
    wrapper = shared_start(paths)
    own = {path: path[len(wrapper) :] for path in paths}
    # One train_station among other places is no split, but train_day beside val_day is.
    kinds = {mention.kind for mention in map(mention_along, own.values()) if mention}
    least = Certainty.IN_PASSING if len(kinds) > 1 else Certainty.AT_THE_END
    mentions = {path: mention_along(names, least) for path, names in own.items()}
    # Beside train itself, train_backup is no part of it. Among places, train_station is one more.
    sure = {m.kind for m in mentions.values() if m and m.certainty > Certainty.IN_PASSING}
    if len({names[:1] for path, names in own.items() if mentions[path] is None}) > 1:
        sure.add("train")
    for path, mention in mentions.items():
        if mention and mention.certainty == Certainty.IN_PASSING and mention.kind in sure:
            mentions[path] = None

    outer = None
    for name in (root_name, *wrapper):
        outer = mention_along([name], Certainty.AT_THE_END) or outer
    if outer and outer.kind != "train" and any(mentions.values()):
        outer = None  # A folder that is called test, and holds splits of its own.
    found = (mentions[path] or outer for path in paths)
    return [mention.split if mention else None for mention in found]

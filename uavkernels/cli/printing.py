"""Tables for the terminal."""

from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from uavkernels.metrics.coco import Scores

# Class names and paths are the user's text, never markup.
console = Console(markup=False, emoji=False, highlight=False)


def say(line: str) -> None:
    console.print(line, soft_wrap=True)


def table(*columns: str, text_columns: int = 1) -> Table:
    """Text on the left, then numbers."""
    result = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, name in enumerate(columns):
        result.add_column(
            name, justify="left" if index < text_columns else "right", overflow="fold"
        )
    return result


def _score(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"


def print_scores(scores: "Scores") -> None:
    rows = table("class", "id", "objects", "AP", "AP50")
    for row in scores.classes:
        rows.add_row(row.name, str(row.id), str(row.objects), _score(row.ap), _score(row.ap50))
    objects = sum(row.objects for row in scores.classes)
    rows.add_row("all", "", str(objects), _score(scores.ap), _score(scores.ap50), style="bold")
    console.print(rows)
    say(
        f"{scores.protocol} protocol, split {scores.split}, {scores.images} images, "
        f"at most {scores.cap} detections for each image and class"
    )
    sizes = (scores.ap_small, scores.ap_medium, scores.ap_large)
    say(f"AP75 {_score(scores.ap75)}; AP small, medium, large {', '.join(map(_score, sizes))}")
    say(f"best F1 {scores.f1:.3f}, at threshold {scores.threshold:.3f}")

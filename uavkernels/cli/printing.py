"""Tables for the terminal."""

from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from uavkernels.metrics.scores import ClassScores, Scores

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


def _figures(row: "ClassScores | Scores", columns: dict[str, str]) -> list[str]:
    return [_score(getattr(row, field)) for field in columns]


def print_scores(scores: "Scores") -> None:
    columns = {"ap": "AP", "ap50": "AP50", "precision": "precision", "recall": "recall", "f1": "F1"}
    if scores.ap50 is None:
        del columns["ap50"]
    rows = table("class", "id", "objects", *columns.values())
    for row in scores.classes:
        rows.add_row(row.name, str(row.id), str(row.objects), *_figures(row, columns))
    objects = sum(row.objects for row in scores.classes)
    rows.add_row("all", "", str(objects), *_figures(scores, columns), style="bold")
    console.print(rows)
    each = "image" if scores.protocol == "visdrone" else "image and class"
    cap = f"at most {scores.cap} detections for each {each}" if scores.cap else "no cap"
    say(f"{scores.protocol} protocol, split {scores.split}, {scores.images} images, {cap}")
    if scores.protocol == "centres":
        say("a hit is a detection whose centre lies in the label's box")
    more = {"AP75": scores.ap75} | {
        f"AP {name[3:].replace('_', ' ')}": value
        for name, value in vars(scores).items()
        if name.startswith("ap_")
    }
    for figures in (more, {f"AR at {cap}": value for cap, value in scores.ar.items()}):
        if shown := [
            f"{name} {_score(value)}" for name, value in figures.items() if value is not None
        ]:
            say("; ".join(shown))
    say(f"precision, recall and F1 are at the best threshold, {scores.threshold:.3f}")

"""Progress bars and notices, on standard error so that results can be piped."""

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


def notices(show: bool) -> Console:
    """Paths and class names are the user's text, never markup."""
    return Console(stderr=True, quiet=not show, markup=False, emoji=False, highlight=False)


def progress_bars(show: bool) -> Progress:
    """Each task needs a `note` field."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
        console=notices(show),
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not show,
    )

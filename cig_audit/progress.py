"""What the user sees while work goes on. All of it goes to standard error."""

import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn
from rich.progress import Progress as Bar

# Users' text is printed too, so nothing is read as markup.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

_LOG_EVERY = 15  # seconds, where there is no terminal to draw a bar on


def say(text: str) -> None:
    console.print(text)


def note(*notices: str) -> None:
    for notice in notices:
        say(f"Note: {notice}")


def duration(seconds: float) -> str:
    for size, name in ((86400, "days"), (3600, "h"), (60, "min")):
        if seconds >= 1.5 * size:
            return f"{seconds / size:.1f} {name}"
    return f"{max(1, round(seconds))} s"


class Progress:
    def __init__(self, title: str, total: int, things: str, done: int = 0) -> None:
        self.title, self.total, self.things = title, total, things
        self.done = self.skipped = done
        self.start = self.logged = time.monotonic()
        columns = (TextColumn(title), BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"))
        self.bar = Bar(*columns, console=console, transient=True, disable=not console.is_terminal)
        self.task = self.bar.add_task("", total=total, completed=done)

    def __enter__(self) -> "Progress":
        self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if console.is_terminal:
            self.bar.stop()

    def skip_to(self, done: int) -> None:
        """For things that turn out to be done already. They do not count towards the pace."""
        self.skipped += done - self.done
        self.done = done

    def advance(self, count: int = 1, remark: str = "", work_left: float | None = None) -> None:
        """Where things differ in cost, `work_left` gives what remains as a multiple of what has been done."""
        now = time.monotonic()
        self.done += count
        if work_left is None:
            work_left = (self.total - self.done) / max(1, self.done - self.skipped)
        left = f"about {duration((now - self.start) * work_left)} left"
        left += f", {remark}" if remark else ""
        self.bar.update(self.task, completed=self.done, description=left)
        if not console.is_terminal and now - self.logged > _LOG_EVERY:
            say(f"{self.title}: {self.done:,}/{self.total:,} {self.things}, {left}")
            self.logged = now

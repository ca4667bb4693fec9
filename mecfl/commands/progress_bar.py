"""The progress bar of a job, a simulation or a study."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mecfl.commands.display import create_console


@contextmanager
def show_progress_bar(name: str, rounds: int) -> Iterator[Callable[[int, str], None]]:
    """Yield a callback `(round_number, remark)`. Without a terminal it prints plain lines."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

    console, last_line, last_print_time = create_console(stderr=True), "", 0.0
    title_column, remark_column = (
        TextColumn(f"{{task.{f}}}", markup=False) for f in ("description", "fields[remark]")
    )
    columns = [title_column, BarColumn(), MofNCompleteColumn(), remark_column]
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task(name, total=rounds, remark="")

        def update_progress(round_number: int, remark: str) -> None:
            nonlocal last_line, last_print_time
            bar.update(task, completed=round_number, remark=remark)
            line = f"{name}: round {round_number}/{rounds} {remark}"
            if (
                bar.disable
                and line != last_line
                and (time.monotonic() > last_print_time + 1 or round_number == rounds)
            ):
                last_line, last_print_time = line, time.monotonic()
                console.print(line)

        yield update_progress

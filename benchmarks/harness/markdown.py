"""Markdown tables, printed a row at a time."""


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*columns, title=None):
    if title:
        print(f"\n{title}\n")
    print_row(*columns)
    print("|---" * len(columns) + "|", flush=True)

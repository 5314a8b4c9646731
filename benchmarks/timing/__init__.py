"""The parts of speed.py. Each prints Markdown tables."""


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*titles: str) -> None:
    row(*titles)
    print("|---" * len(titles) + "|")

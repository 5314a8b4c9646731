"""The errors that users can mend themselves."""

from collections.abc import Iterable


class SlenderError(ValueError):
    """Its message names the cause and the remedy, so commands print it without a traceback."""


class CommandError(SlenderError, SystemExit):
    """Ends one of nnU-Net's commands, which catch nothing, with a message instead of a traceback."""

    def __init__(self, message: str):
        super().__init__(message)
        self.code = message


def format_list(items: Iterable[object], most: int = 20) -> str:
    """Join items for a message, cutting a long list short."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest

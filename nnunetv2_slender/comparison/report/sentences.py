"""What a leaderboard shows, and what it cannot show, in words."""

from nnunetv2_slender.comparison import standings, statistics
from nnunetv2_slender.comparison.leaderboard import Leaderboard
from nnunetv2_slender.errors import format_list


def heading(board: Leaderboard) -> str:
    return f"{board.dataset.name}: {'test set' if board.question.test else 'cross-validation'}"


def scope(board: Leaderboard) -> str:
    count = len(board.cases)
    cases = f"{count} case{'s' * (count != 1)}" + (
        f" in {board.groups} groups" if board.groups < count else ""
    )
    classes = [board.question.label] if board.question.label else board.classes
    what = f"of {classes[0]}" if len(classes) == 1 else f"over {len(classes)} classes"
    where = ", inside the field of view" if board.has_fov else ""
    return f"Ranked by mean {board.measure.name} {what}, on {cases}{where}."


def verdict(board: Leaderboard) -> list[str]:
    leader, comparisons = board.entries[0], board.against_leader
    if not comparisons:
        return [f"{leader.name} is the only run, so there is nothing to compare it with."]
    beaten = [entry.name for entry, comparison in comparisons.items() if comparison.is_clear]
    close = [entry.name for entry, comparison in comparisons.items() if comparison.verdict == standings.TIED]
    sentences = []
    if close:
        sentences.append(f"{leader.name} ranks first, but cannot be told apart from {format_list(close)}.")
    if beaten:
        sentences.append(f"{'It' if close else leader.name} is better than {format_list(beaten)}.")
    if lacking := [e.name for e in comparisons if e.name not in (*beaten, *close)]:
        sentences.append(f"There is no {board.measure.name} for {format_list(lacking)}.")
    groups = statistics.scored_groups(*(entry.sample for entry in board.entries))
    family = min((c.family for c in comparisons.values() if c.verdict == standings.TIED), default=0)
    if family and not beaten and groups < (needed := statistics.fewest_groups(family)):
        units = "groups" if board.groups < len(board.cases) else "cases"
        sentences.append(
            f"To show a difference, the test needs at least {needed} {units}, and it has {groups}."
        )
    return sentences


def cautions(board: Leaderboard) -> list[str]:
    notes = board.notes.copy()
    if len({device for entry in board.entries for device in entry.devices}) > 1:
        where = "; ".join(
            f"{entry.name} on {format_list(entry.devices)}" for entry in board.entries if entry.devices
        )
        notes.append(f"Training times are from different hardware: {where}.")
    if len(board.entries) > 1:
        notes.append("Intervals and tests cover the choice of cases, not the luck of a training's seed.")
    return notes

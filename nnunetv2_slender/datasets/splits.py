"""Cross-validation folds and test sets that keep related cases, such as a person's two eyes, together."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from nnunetv2_slender.errors import SlenderError

FOLDS = 5


def grouped_splits(group_of_case: Mapping[str, str]) -> list[dict[str, list[str]]]:
    """The content of nnU-Net's splits_final.json: five folds, fewer with fewer groups, none with one."""
    groups = _shuffled_groups(group_of_case, seed=12345)
    if len(groups) < 2:
        return []
    folds: list[set[str]] = [set() for _ in range(min(FOLDS, len(groups)))]
    for cases in sorted(groups, key=len, reverse=True):
        min(folds, key=len).update(cases)
    return [{"train": sorted(group_of_case.keys() - fold), "val": sorted(fold)} for fold in folds]


def held_out(group_of_case: Mapping[str, str], share: float, seed: int) -> set[str]:
    """Random whole groups that come nearest to a share of the cases. At least one, and never all."""
    if not 0 < share < 1 or not 0 <= seed < 2**32:
        raise SlenderError(
            "--hold-out needs a share between 0 and 1, such as 0.2, and a seed from 0 to 2^32."
        )
    groups = _shuffled_groups(group_of_case, seed)
    if len(groups) < 2:
        raise SlenderError("--hold-out needs two independent cases or groups, to leave one for training.")
    sizes = np.cumsum([len(group) for group in groups[:-1]])
    count = 1 + np.abs(sizes - share * len(group_of_case)).argmin()
    return {case for group in groups[:count] for case in group}


def _shuffled_groups(group_of_case: Mapping[str, str], seed: int) -> list[list[str]]:
    members = defaultdict(list)
    for case, group in sorted(group_of_case.items()):
        members[group].append(case)
    groups = list(members.values())
    # RandomState's stream is frozen, so every NumPy gives the same order.
    return [groups[i] for i in np.random.RandomState(seed).permutation(len(groups))]

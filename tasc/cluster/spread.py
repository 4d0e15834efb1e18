"""Sharing a scheduler's tasks evenly. Each node works out the same plan, and does its own part."""

from collections import Counter
from collections.abc import Mapping, Sequence


def plan(members_by_task: Mapping[str, Sequence[str]]) -> dict[str, str]:
    """The heir of each task that should move. A task's members start with its owner."""
    load, heirs = Counter(members[0] for members in members_by_task.values()), {}
    for key, members in sorted(members_by_task.items()):
        heir = min(members, key=load.__getitem__)
        if load[members[0]] > load[heir] + 1:
            heirs[key] = heir
            load[members[0]] -= 1
            load[heir] += 1
    return heirs

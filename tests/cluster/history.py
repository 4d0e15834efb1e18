"""Judges what nodes reported against what the store held in the end.

Every run reports its mark and the mark that it followed, so the stored mark leads back through the
one true history. All that any node heard, or ran on from, must lie on that line.
"""

from collections import defaultdict


def violations(reports, states):
    """`reports` has each process's reports in order, and `states` each task's count and mark."""
    by_task = defaultdict(lambda: defaultdict(list))
    for node, said in reports.items():
        for each in said:
            if hasattr(each, "task"):
                by_task[each.task][node].append(each)
    return [
        f"{task}: {violation}"
        for task, by_node in by_task.items()
        for violation in _of_task(by_node, states.get(task))
    ]


def _of_task(by_node, state):
    if state is None:
        yield "lost: the store has no state"
        return
    everything = [each for said in by_node.values() for each in said]
    line = _line_to(state, [each for each in everything if each.kind == "ran"])
    for node, said in by_node.items():
        for each in said:
            if each.kind == "notice":
                yield f"disturbed: {node} was told {each.event}"
            elif each.kind == "heard":
                yield from _on_line(line, each.count, each.mark, f"{node} heard")
            elif each.kind == "ran":
                yield from _on_line(line, each.count - 1, each.follows, f"{node} went on from")
        joins = {each.count for each in everything if each.kind == "init" and each.joiner == node}
        yield from _in_order(node, said, joins)


def _line_to(state, runs):
    """The mark at each count."""
    follows = {run.mark: run.follows for run in runs}
    line, (last, mark) = {}, state
    for count in range(last, -1, -1):
        line[count], mark = mark, follows.get(mark)
    return line


def _on_line(line, count, mark, who):
    if count not in line:
        yield f"lost: {who} {count}, and the store ends at {max(line)}"
    elif line[count] != mark:
        yield f"forked: {who} {count} as {mark}, and the store's history has {line[count]}"


def _in_order(node, said, joins):
    """`joins` has the count at each try of the node's `init`.

    A mere listener has none. It is told that it has missed some, but not always how many.
    """
    last, excused = None, 0
    for each in said:
        if each.kind == "lagged":
            excused += each.missed
        if each.kind != "heard":
            continue
        if each.seq != each.count:
            yield f"misnumbered: {node} heard {each.count} as message {each.seq}"
        if last is None:
            if joins and not min(joins) < each.count <= max(joins) + 1 + excused:
                yield f"missing: {node} joined at {sorted(joins)} and first heard {each.count}"
        elif each.count <= last:
            yield f"repeated or reordered: {node} heard {each.count} after {last}"
        elif each.count != last + 1 + excused and (joins or not excused):
            yield f"missing: {node} heard {each.count} after {last}, and was told of {excused} lost"
        last, excused = each.count, 0

"""The steps from the groups that run to the groups of a new plan."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from kvferry_deploy.plan import ROUTER, Group


@dataclass(frozen=True)
class Step:
    stop: tuple[Group, ...] = ()
    start: tuple[Group, ...] = ()


def next_step(
    running: Sequence[Group], unready: Collection[str], wanted: Sequence[Group]
) -> Step | None:
    """None when there is nothing to do, or nothing until more groups are ready.

    Changed replicas are replaced one at a time, so that the others go on serving.
    """
    names = {group.name for group in wanted}
    stale = [group for group in running if group not in wanted]
    obstacles = {
        group.name: tuple(old for old in stale if _is_in_the_way(old, group))
        for group in wanted
        if group not in running
    }
    if free := tuple(group for group in wanted if obstacles.get(group.name) == ()):
        return Step(start=free)
    if useless := tuple(g for g in stale if g.name not in names or g.name in unready):
        return Step(stop=useless)
    # A replica proves itself by a handoff, so there is no waiting for one that lacks a partner.
    has_partners = {group.role for group in running} >= {group.role for group in wanted}
    if not obstacles or (unready and has_partners):
        return None
    return Step(stop=next(iter(obstacles.values())))


def _is_in_the_way(old: Group, new: Group) -> bool:
    would_mix_caches = ROUTER not in (old.role, new.role) and old.generation != new.generation
    return old.name == new.name or would_mix_caches or bool(_holdings(old) & _holdings(new))


def _holdings(group: Group) -> set[tuple[str, str, int]]:
    return {
        (process.host, kind, number)
        for process in group.processes
        for kind, numbers in (("device", process.devices), ("port", process.ports.values()))
        for number in numbers
    }

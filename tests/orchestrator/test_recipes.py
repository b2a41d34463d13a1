import json
import re
import shlex

import pytest

from kvferry.cli.common import run_checks
from kvferry.files import shipped
from kvferry.flags.table import canonical
from kvferry.planning.report import describe
from tests.orchestrator.published import PLANNED, published

RECIPES = [name for name in shipped.topologies() if name not in ("demo", "sim")]


def leaves(name, value):
    if isinstance(value, dict):
        return {
            k: v for key, item in value.items() for k, v in leaves(f"{name}.{key}", item).items()
        }
    return {name: value}


def decoded(word):
    try:
        return json.loads(word)
    except ValueError:
        return word


def settings(words):
    """Each flag's value, with a JSON flag's keys as `flag.key`."""
    given = []
    for word in words:
        if re.match(r"--?[a-z]", word):
            flag, equals, value = word.partition("=")
            given.append((flag, [value] if equals else []))
        else:
            given[-1][1].append(word)
    found = {}
    for flag, values in given:
        head, dot, keys = flag.partition(".")
        name, is_negated = canonical(head)
        values = [decoded(value) for value in values] or [not is_negated]
        found |= leaves(name + dot + keys, values[0] if len(values) == 1 else values)
    return found


@pytest.mark.parametrize("name", RECIPES)
def test_the_plan_equals_the_published_settings_but_for_the_stated_reasons(name):
    processes = describe(run_checks(name, None).plan)["processes"][1:]
    for role in {process["role"] for process in processes}:
        leader = next(process for process in processes if process["role"] == role)
        ours = settings(leader["argv"][leader["argv"].index("serve") + 2 :])
        ours |= leader["env"] | dict.fromkeys(leader["unset"], "unset")
        recipe = published(name, role)
        theirs = settings(shlex.split(recipe.flags))
        theirs |= dict(word.split("=", 1) for word in recipe.env.split())
        differing = {
            key: (theirs.get(key), ours.get(key))
            for key in (ours.keys() | theirs.keys()) - PLANNED.keys()
            if theirs.get(key) != ours.get(key) and not (theirs.get(key) == "*" and key in ours)
        }
        assert {k: v for k, v in differing.items() if k not in recipe.differences} == {}, role
        assert recipe.differences.keys() - differing.keys() == set(), role


def test_amds_second_node_is_headless_and_starts_at_rank_8():
    processes = describe(run_checks("glm51-mi300x-ep16", None).plan)["processes"]
    follower = next(process for process in processes if process["name"] == "decode-0-node1")
    flags = settings(follower["argv"][follower["argv"].index("serve") + 2 :])
    assert (flags["headless"], flags["data-parallel-start-rank"]) == (True, 8)
    assert "api-server-count" not in flags


def test_each_ascend_rank_has_its_own_process_and_dies():
    plan = run_checks("dsv4-flash-910c-split", None).plan
    prefill = [p for p in describe(plan)["processes"] if p["role"] == "prefill"]
    dies = [process["env"]["ASCEND_RT_VISIBLE_DEVICES"] for process in prefill]
    assert dies == ["0,1,2,3", "4,5,6,7", "8,9,10,11", "12,13,14,15"]
    assert {"/dev/davinci15", "/dev/hisi_hdc"} <= set(plan.container.device_files)
    assert "/usr/local/Ascend/driver/lib64" in plan.container.driver_mounts

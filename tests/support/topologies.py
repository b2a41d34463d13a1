"""Checks and plans topologies that a test writes inline."""

import textwrap

from kvferry import checks
from kvferry.files import document, schema
from kvferry.files.site import Site
from kvferry.findings import InvalidInput
from kvferry.planning.report import describe

HEAD = "model: acme/small\nhardware: h200\n"
SPLIT = "prefill: {}\ndecode: {}\n"


def outcome(topology, site=None):
    content = topology if isinstance(topology, bytes) else textwrap.dedent(topology).encode()
    try:
        site_source = document.parse(site.encode(), "site.yaml") if site else None
        parsed_site = schema.validate(Site, site_source) if site else None
        return checks.check(document.parse(content, "t.yaml"), parsed_site, site_source)
    except InvalidInput as invalid:
        return checks.Outcome(invalid.findings)


def errors(topology, site=None):
    return [f for f in outcome(topology, site).findings if f.severity == "error"]


def only_error(topology, site=None):
    (finding,) = errors(topology, site)
    return finding


def planned(topology, site=None):
    """The plan's processes by name, as `kvferry plan --json` gives them."""
    result = outcome(topology, site)
    assert result.plan, "\n".join(map(str, result.findings))
    return {process["name"]: process for process in describe(result.plan)["processes"]}


def flags_of(process):
    """Flag to True, its value, or its list of values."""
    words = process["argv"][process["argv"].index("serve") + 2 :]
    values = {}
    for word in words:
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            assert name not in values, f"--{name} is given twice"
            values[name] = [value] if equals else []
        else:
            values[name].append(word)
    return {n: True if not v else v[0] if len(v) == 1 else v for n, v in values.items()}

"""Pages that list things from the code. `python -m tests.orchestrator.test_docs` rewrites them."""

import json
import re
from pathlib import Path

import pytest
from pydantic import ByteSize

from kvferry.checks import RULES
from kvferry.cli.common import run_checks
from kvferry.files import shipped
from kvferry_router.gateway import Gateway
from kvferry_router.settings import RouterOptions, Settings

DOCS = Path(__file__).parents[2] / "docs"


def table(*rows):
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def rules():
    def order(rule):
        number = re.fullmatch(r"R(\d+)", rule.id)
        return (1, int(number[1]), "") if number else (0, min(rule.stage, 2), rule.id)

    return table(
        ("Id", "What must hold"), *((f"`{r.id}`", r.summary) for r in sorted(RULES, key=order))
    )


def recipes():
    rows = [("Name", "Build", "Connector", "Nodes")]
    for name in sorted(shipped.topologies()):
        result = run_checks(name, None)
        setup = result.setup
        if setup.is_accelerated:
            rows.append(
                (f"`{name}`", setup.build.name, setup.connector or "none", len(result.plan.hosts))
            )
    return table(*rows)


def router_settings():
    def default(field):
        value = field.default
        if isinstance(value, ByteSize):
            return value.human_readable().replace(".0", "")
        if isinstance(value, float):
            return f"{value:g}s"
        return "" if value is None else json.dumps(value).strip('"')

    fields = RouterOptions.model_fields.items()
    rows = ((f"`{name}`", default(field), field.description) for name, field in fields)
    return table(("Key", "Default", "Meaning"), *rows)


def router_metrics():
    families = Gateway(Settings()).metrics.collect()
    rows = (
        (f"`{each.name}{'_total' * (each.type == 'counter')}`", each.type, each.documentation)
        for each in families
    )
    return table(("Metric", "Type", "Meaning"), *rows)


def current(page, content):
    text = (DOCS / page).read_text()
    block = re.search(r"(?<=<!-- from the code -->\n).*?(?=<!-- end -->)", text, re.S)
    return text[: block.start()] + content() + "\n" + text[block.end() :]


PAGES = {
    "checks.md": rules,
    "monitoring.md": router_metrics,
    "recipes.md": recipes,
    "router.md": router_settings,
}


@pytest.mark.parametrize("page", PAGES)
def test_the_page_lists_what_the_code_has(page):
    assert (DOCS / page).read_text() == current(page, PAGES[page])


@pytest.mark.parametrize("page", [*DOCS.parent.glob("*.md"), *DOCS.iterdir()], ids=lambda p: p.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
        slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
        assert not anchor or anchor in slugs, (path, anchor)


if __name__ == "__main__":
    for page, content in PAGES.items():
        (DOCS / page).write_text(current(page, content))

"""Pages that list things from the code. `python -m tests.orchestrator.test_docs` rewrites them."""

import re
from pathlib import Path

import pytest

from kvferry.checks import RULES
from kvferry.cli.common import run_checks
from kvferry.files import shipped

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


def current(page, content):
    text = (DOCS / page).read_text()
    block = re.search(r"(?<=<!-- from the code -->\n).*?(?=<!-- end -->)", text, re.S)
    return text[: block.start()] + content() + "\n" + text[block.end() :]


PAGES = {"checks.md": rules, "recipes.md": recipes}


@pytest.mark.parametrize("page", PAGES)
def test_the_page_lists_what_the_code_has(page):
    assert (DOCS / page).read_text() == current(page, PAGES[page])


if __name__ == "__main__":
    for page, content in PAGES.items():
        (DOCS / page).write_text(current(page, content))

"""Opens a report in Chromium, offline."""

import shutil

from playwright.sync_api import sync_playwright

from tests.deploy.rigs.programs import require

# As a name in a report, it must stay text: in HTML, in SVG and in matplotlib's mathematics.
MARKUP = "<script>document.title=1</script><img src=x>$\\x$"


def check_report(path, *texts):
    """The page draws its plots, shows `texts`, and needs nothing but itself."""
    require("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, fetched = browser.new_page(offline=True), []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(path.as_uri())
        assert [url for url in fetched if not url.startswith("data:")] == [path.as_uri()]
        assert page.locator("script").count() == 0
        plots = page.locator("svg, img").all()
        assert plots and all(plot.bounding_box()["width"] > 300 for plot in plots)
        assert page.evaluate("[...document.images].every(image => image.naturalWidth)")
        shown = page.inner_text("body")
        assert [text for text in texts if text not in shown] == []

"""Opens a page in headless Chromium, and fails on any console error or network request."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.postgres import tool


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=tool("chromium"))
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def opened(browser, path, width=1280, height=800, **options):
    faults, url = [], path.resolve().as_uri()
    with browser.new_context(viewport={"width": width, "height": height}, **options) as context:
        context.set_default_timeout(120_000)
        page = context.new_page()
        page.on(
            "console", lambda said: said.type in ("error", "warning") and faults.append(said.text)
        )
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("request", lambda request: request.url != url and faults.append(request.url))
        page.goto(url)
        assert faults == []
        page.wait_for_selector("body[data-drawn]")
        yield page
    assert faults == []

"""The system's headless Chromium, driven by Playwright."""

from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support.environment import require_program

_FLAGS = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
)


@contextmanager
def launch_chromium():
    """Yield a browser. Use a module-scoped fixture: a process can run only one at a time."""
    executable = require_program("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=_FLAGS)
        try:
            yield browser
        finally:
            browser.close()


@contextmanager
def open_page(browser, path, *, width=1280, height=900, **options):
    """Yield the page at `path`. Fail on exit after a console error, a dialog or a request.

    `options` are passed to Playwright's `new_context`, for example `color_scheme="dark"`.
    """
    url = path.resolve().as_uri()
    errors = []
    viewport = {"width": width, "height": height}
    with browser.new_context(viewport=viewport, offline=True, **options) as context:
        page = context.new_page()
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url != url and errors.append(request.url))
        page.goto(url)
        yield page
    assert not errors, errors


def has_horizontal_overflow(page):
    return page.evaluate("document.documentElement.scrollWidth > innerWidth")


def paste_from_clipboard(page, text):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.evaluate("text => navigator.clipboard.writeText(text)", text)
    page.keyboard.press("Control+V")

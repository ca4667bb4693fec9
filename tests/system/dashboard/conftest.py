import re

import pytest
from playwright.sync_api import expect
from support.browser import LAPTOP_VIEWPORT
from support.dashboard import launch_chromium

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """Fails on a script error, a content security policy violation or an external request."""
    page, errors, origins = browser.new_page(viewport=LAPTOP_VIEWPORT), [], set()
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda line: "Failed to load" in line.text or errors.append(line.text))
    page.on("request", lambda request: origins.add(re.match(r"\w+:/*[\d.]*", request.url)[0]))
    yield page
    page.close()
    assert errors == [] and origins <= {"http://127.0.0.1", "file:///"}

"""Locators and assertions for the dashboard's pages."""

LAPTOP_VIEWPORT, PHONE_VIEWPORT = {"width": 1280, "height": 800}, {"width": 360, "height": 740}

# Returns the elements that extend beyond their card or the window.
FIND_OVERFLOW_SCRIPT = """() => [...document.querySelectorAll("#page *:not(thead, thead *)")]
    .filter((node) => {
        const container = node.parentElement.closest(".card, .tile") ?? document.body;
        const [box, bounds] = [node, container].map((each) => each.getBoundingClientRect());
        return box.width && (box.right > bounds.right + 1 || box.left < bounds.left - 1);
    })
    .map((node) => node.outerHTML.slice(0, 100))"""


def get_login_url(server):
    return server.client.dashboard()["login_url"]


def find_card(page, title):
    return page.locator(".card", has=page.get_by_role("heading", name=title))


def assert_no_overflow(page):
    for size in (PHONE_VIEWPORT, {"width": 1024, "height": 768}, LAPTOP_VIEWPORT):
        page.set_viewport_size(size)
        page.evaluate("() => new Promise(requestAnimationFrame)")
        assert page.evaluate(FIND_OVERFLOW_SCRIPT) == []


def read_table(card):
    """Return the text of each cell of a card's table, by the text of its row's first cell."""
    card.locator("tbody tr").first.wait_for()
    rows = card.locator("tbody tr").evaluate_all(
        "(rows) => rows.map((row) => [...row.cells].map((cell) => cell.textContent))"
    )
    return {first: others for first, *others in rows}

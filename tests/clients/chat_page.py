"""The chat view, which the console and the browser engine share, as a user works it."""

from playwright.sync_api import expect


def configure(page, **settings):
    """Each name is a field's label, with underscores for spaces."""
    for label, value in settings.items():
        page.get_by_label(label.replace("_", " ")).fill(str(value))


def start(page, message):
    """Returns the reply, which may still be streaming."""
    replies = page.get_by_role("article", name="Reply")
    page.get_by_label("Message", exact=True).fill(message)
    reply = replies.nth(replies.count())
    page.keyboard.press("Enter")
    return reply


def finished(reply, timeout=None):
    expect(reply).to_have_attribute("aria-busy", "false", timeout=timeout and timeout * 1000)
    return reply


def ask(page, message):
    return finished(start(page, message))


def fact(reply, name):
    return reply.locator(f"dt:text-is('{name}') + dd")


def fits_its_window(page):
    """Whether the view can be read without scrolling sideways."""
    return page.evaluate(
        "[document.documentElement, ...document.querySelectorAll('main, .log')].every((box) => box.scrollWidth <= box.clientWidth)"
    )

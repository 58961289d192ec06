"""The review page as a reader uses it, with real keys and clicks, in Chromium (Playwright) or Firefox (Marionette).

Playwright drives only its own build of Firefox, so the installed one needs Mozilla's driver.
"""

import shutil
import socket
import time
from contextlib import contextmanager

import pytest

WIDTH, HEIGHT = 1366, 768
_COLLECT_ERRORS = """
window.errors = [];
addEventListener("error", event => errors.push(event.message));
addEventListener("unhandledrejection", event => errors.push(String(event.reason)));
"""


class Reader:
    """What both browsers share. `js(code, *arguments)` runs a function's body, and returns its value."""

    def open(self, page, *, wait=True):
        """Leave the present page, in which no script may have failed, for another."""
        self.leave()
        self.navigate(page.as_uri())
        self.js(_COLLECT_ERRORS)
        if wait:
            self.look()
        return self

    def leave(self):
        errors = self.js("return window.errors ?? []")
        self.navigate("about:blank")
        assert not errors

    def wait_for(self, condition):
        deadline = time.monotonic() + 30
        while not self.js(f"return Boolean({condition})"):
            assert time.monotonic() < deadline, f"Never true: {condition}"
            time.sleep(0.04)

    def look(self):
        """Wait until the pictures are on the screen."""
        self.wait_for("document.getElementById('views').ariaBusy === 'false'")

    def press(self, *keys):
        """Press each key, such as "r" or "Control+z", and look at the pictures after each."""
        for key in keys:
            self.tap(key)
            self.look()

    def texts(self, selector):
        return self.js("return [...document.querySelectorAll(arguments[0])].map(node => node.textContent)", selector)

    def text(self, selector):
        (text,) = self.texts(selector)
        return text

    def column(self, table, title):
        return self.texts(f"#{table} tbody td:nth-child({self.texts(f'#{table} th').index(title) + 1})")

    def sort_by(self, table, title):
        self.click(f"#{table} th:nth-child({self.texts(f'#{table} th').index(title) + 1}) button")

    def box(self, selector):
        """The left, top, width and height of an element."""
        code = "const b = document.querySelector(arguments[0]).getBoundingClientRect();"
        return self.js(code + "return [b.left, b.top, b.width, b.height]", selector)

    def middle(self, selector):
        left, top, width, height = self.box(selector)
        return round(left + width / 2), round(top + height / 2)

    def click(self, selector):
        self.click_at(*self.middle(selector))

    def write(self, selector, text):
        """Type into a field in place of what it holds, and press Enter."""
        self.click(selector)
        for key in ("Control+a", "Backspace", *text, "Enter"):
            self.tap(key)

    def choose(self, selector, value):
        code = """const select = document.querySelector(arguments[0]);
            select.value = arguments[1];
            for (const type of ["input", "change"]) select.dispatchEvent(new Event(type, { bubbles: true }));"""
        self.js(code, selector, value)
        self.look()

    def answer(self, value):
        """Wait for a question, press the button with this value, and return the question's text."""
        self.wait_for("document.getElementById('question').open")
        text = self.text("#question")
        self.click(f"#question button[value='{value}']")
        self.js("return new Promise(resolve => requestAnimationFrame(() => setTimeout(resolve)))")
        self.look()
        return text


class Chromium(Reader):
    def __init__(self, context):
        self.page = context.new_page()
        self.page.on("dialog", lambda dialog: dialog.accept())

    def navigate(self, address):
        self.page.goto(address)

    def js(self, code, *arguments):
        return self.page.evaluate(f"values => (function () {{ {code} }})(...values)", list(arguments))

    def tap(self, key):
        self.page.keyboard.press(key)

    def hold(self, key, repeats, pause):
        for _ in range(repeats):
            self.page.keyboard.down(key)
            time.sleep(pause)
        self.page.keyboard.up(key)

    def click_at(self, x, y):
        self.page.mouse.click(x, y)

    def double_click(self, selector):
        """Click twice, so slowly that the next pictures are drawn in between."""
        self.page.mouse.move(*self.middle(selector))
        for count in (1, 2):
            self.page.mouse.down(click_count=count)
            self.page.mouse.up(click_count=count)
            self.look()

    def drag(self, start, end, button):
        self.page.mouse.move(*start)
        self.page.mouse.down(button=button)
        self.page.mouse.move(*end)
        self.page.mouse.up(button=button)

    def wheel(self, selector, pixels):
        self.page.mouse.move(*self.middle(selector))
        self.page.mouse.wheel(0, pixels)

    def load(self, path):
        self.page.set_input_files("#file", path)

    def save(self, path, button="#save"):
        with self.page.expect_download() as download:
            self.click(button)
        download.value.save_as(path)
        return path


class Firefox(Reader):
    def __init__(self, driver, downloads):
        self.driver, self.downloads = driver, downloads
        self.keyboard = lambda: driver.actions.sequence("key", "keyboard")
        self.mouse = lambda: driver.actions.sequence("pointer", "mouse", {"pointerType": "mouse"})

    def navigate(self, address):
        self.driver.navigate(address)

    def js(self, code, *arguments):
        return self.driver.execute_script(code, arguments, sandbox=None)

    def tap(self, key):
        from marionette_driver.keys import Keys

        spelled = {"Backspace": "BACK_SPACE", "PageDown": "PAGE_DOWN", "PageUp": "PAGE_UP"}
        parts = [key] if len(key) == 1 else key.split("+")
        names = [spelled.get(part, part.removeprefix("Arrow").upper()) for part in parts]
        codes = [part if len(part) == 1 else getattr(Keys, name) for part, name in zip(parts, names, strict=True)]
        actions = self.keyboard()
        for code in codes:
            actions.key_down(code)
        for code in reversed(codes):
            actions.key_up(code)
        actions.perform()

    def hold(self, key, repeats, pause):
        actions = self.keyboard()
        for _ in range(repeats):
            actions.key_down(key).pause(round(1000 * pause))
        actions.key_up(key).perform()

    def click_at(self, x, y):
        self.mouse().pointer_move(x, y).click().perform()
        self.driver.actions.release()  # or the next click would count as this one's second

    def double_click(self, selector):
        """Marionette counts clicks by the clock, which a busy machine upsets, so the second one is made in the page."""
        self.click(selector)
        self.look()
        self.js("document.querySelector(arguments[0]).dispatchEvent(new MouseEvent('click', { detail: 2 }))", selector)

    def drag(self, start, end, button):
        number = {"left": 0, "right": 2}[button]
        self.mouse().pointer_move(*start).pointer_down(number).pointer_move(*end).pointer_up(number).perform()

    def wheel(self, selector, pixels):
        self.driver.actions.sequence("wheel", "wheel").scroll(*self.middle(selector), 0, pixels).perform()

    def load(self, path):
        self.js("document.getElementById('file').hidden = false")  # Marionette types only into what is visible
        self.driver.find_element("id", "file").send_keys(str(path))

    def save(self, path, button="#save"):
        self.click(button)
        deadline = time.monotonic() + 30
        while [(file.suffix, file.stat().st_size > 0) for file in self.downloads.iterdir()] != [(".csv", True)]:
            assert time.monotonic() < deadline, "Nothing was saved"
            time.sleep(0.05)
        return shutil.move(next(self.downloads.iterdir()), path)


@contextmanager
def chromium(browser):
    """Yield a reader in Playwright's `browser`, offline. She must never ask for anything but files."""
    context, addresses = browser.new_context(offline=True, viewport={"width": WIDTH, "height": HEIGHT}), []
    context.on("request", lambda request: addresses.append(request.url))
    yield Chromium(context)
    context.close()
    assert all(address.startswith(("file:", "blob:")) for address in addresses)


@contextmanager
def firefox(folder):
    """Yield a reader in a new Firefox, whose profile and downloads lie in `folder`."""
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("Firefox is not installed")
    from marionette_driver.marionette import Marionette

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (downloads := folder / "downloads").mkdir()
    preferences = {
        "browser.download.folderList": 2,
        "browser.download.dir": str(downloads),
        "browser.download.alwaysOpenPanel": False,
        "network.dns.disabled": True,
    }
    log = str(folder / "firefox.log")
    driver = Marionette(bin=program, port=port, headless=True, prefs=preferences, workspace=str(folder), gecko_log=log)
    try:
        driver.start_session()
        frame = driver.execute_script("return [outerWidth - innerWidth, outerHeight - innerHeight]")
        driver.set_window_rect(width=WIDTH + frame[0], height=HEIGHT + frame[1])
        yield Firefox(driver, downloads)
    finally:
        driver.cleanup()

"""Headless Chromium on a host of the test bed, driven through its debugging pipe."""

import base64
import itertools
import json
import subprocess

from tests.agents.rig import ROOT
from tests.waiting import wait_for

SCREENS = ROOT / "build/screens"
_ON_PIPES = 'exec chromium "$@" 3<&0 4>&1 </dev/null >&2'
_FLAGS = ("--headless", "--no-sandbox", "--disable-gpu", "--remote-debugging-pipe")
_QUIET = ("--disable-background-networking", "--disable-dev-shm-usage", "--hide-scrollbars")
_WRONG_CLOCK = """
const OFF_BY = 27.3 * 3600e3;
Date = class extends Date {
  constructor(...given) { given.length ? super(...given) : super(Date.now()); }
  static now() { return super.now() + OFF_BY; }
};
"""
_KEY_CODES = {"Tab": 9, "Enter": 13, "Escape": 27, "ArrowRight": 39, "ArrowDown": 40, "/": 191}
_NAVIGATING = ("context was destroyed", "navigated or closed", "Cannot find")


class Chromium:
    def __init__(self, host):
        words = (*_FLAGS, *_QUIET, f"--user-data-dir={host.folder / 'profile'}")
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        self._process = host.spawn("sh", "-c", _ON_PIPES, "sh", *words, log="chromium", **pipes)
        self._ids, self._unread, self._events = itertools.count(1), b"", []

    def call(self, method, session=None, **params):
        message = {"id": next(self._ids), "method": method, "params": params, **(session or {})}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while (answer := self._read()).get("id") != message["id"]:
            self._events.append(answer)
        assert "error" not in answer, answer
        return answer["result"]

    def _read(self):
        while b"\0" not in self._unread:
            data = self._process.stdout.read1()
            assert data, "Chromium has exited"
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def heard(self, method, session):
        own = (each for each in self._events if each.get("sessionId") == session["sessionId"])
        return [each["params"] for each in own if each.get("method") == method]


class Tab:
    """Its clock is wrong, so that every test shows that the page does not go by it."""

    def __init__(self, browser):
        self._browser = browser
        self._target = browser.call("Target.createTarget", url="about:blank")
        self._session = browser.call("Target.attachToTarget", **self._target, flatten=True)
        for domain in ("Page", "Runtime", "Network", "Log"):
            self.call(f"{domain}.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)
        self.call("Emulation.setTimezoneOverride", timezoneId="UTC")
        self.call("Page.addScriptToEvaluateOnNewDocument", source=_WRONG_CLOCK)
        self.resize(1400, 900)

    def call(self, method, **params):
        return self._browser.call(method, self._session, **params)

    def close(self):
        self._browser.call("Target.closeTarget", **self._target)

    def open(self, url):
        self.call("Page.navigate", url=url)

    def reload(self):
        self.evaluate("window.isOld = true")
        self.call("Page.reload")
        self.await_true("!window.isOld")

    def _heard(self, method):
        return self._browser.heard(method, self._session)

    def requests(self):
        return [each["request"]["url"] for each in self._heard("Network.requestWillBeSent")]

    def complaints(self):
        """Uncaught exceptions, and breaches of the page's policy."""
        logged = [each["entry"] for each in self._heard("Log.entryAdded")]
        breaches = [entry for entry in logged if entry["source"] != "network"]
        return self._heard("Runtime.exceptionThrown") + breaches

    def resize(self, width, height):
        metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **metrics)

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def texts(self, selector):
        found = f"document.querySelectorAll({json.dumps(selector)})"
        return self.evaluate(f"[...{found}].map((each) => each.textContent)")

    def await_(self, look, what):
        """Also while the page is being replaced by another."""

        def attempt():
            try:
                return look()
            except AssertionError as error:
                if not any(words in str(error) for words in _NAVIGATING):
                    raise

        try:
            return wait_for(attempt, what, 60)
        except AssertionError as error:
            page = self.evaluate("`${location.hash}\\n${document.body.innerText.slice(0, 3000)}`")
            raise AssertionError(f"{error}\n{self.complaints()}\n{page}") from None

    def await_true(self, expression):
        return self.await_(lambda: self.evaluate(expression), expression)

    def await_text(self, selector, text=""):
        """Gives the whole text of the element that has it."""

        def look():
            return [each for each in self.texts(selector) if text in each]

        return self.await_(look, f"{text!r} in {selector}")[0]

    def await_texts(self, selector, texts):
        self.await_(lambda: self.texts(selector) == texts, f"{selector} to be {texts}")

    def await_count(self, selector, count):
        self.await_(lambda: len(self.texts(selector)) == count, f"{count} of {selector}")

    def set_hidden(self, hidden):
        """Either way, the page's feeds wake."""
        self.evaluate(
            "Object.defineProperty(document, 'hidden', "
            f"{{ value: {json.dumps(hidden)}, configurable: true }});"
            "document.dispatchEvent(new Event('visibilitychange'))"
        )

    def click(self, selector):
        self.await_true(
            f"((it) => it && !it.click())(document.querySelector({json.dumps(selector)}))"
        )

    def press(self, *keys):
        for key in keys:
            event = {"key": key, "windowsVirtualKeyCode": _KEY_CODES[key]}
            text = {"Enter": "\r", "/": "/"}.get(key, "")
            self.call("Input.dispatchKeyEvent", type="keyDown", text=text, **event)
            self.call("Input.dispatchKeyEvent", type="keyUp", **event)

    def search(self, text):
        self.evaluate("document.activeElement.blur()")
        self.press("/")
        self.call("Input.insertText", text=text)
        self.await_text("#jobs h2", f"“{text}”")

    def photograph(self, name):
        SCREENS.mkdir(parents=True, exist_ok=True)
        picture = base64.b64decode(self.call("Page.captureScreenshot")["data"])
        (SCREENS / f"{name}.png").write_bytes(picture)

"""The system's Chromium, headless and driven by Playwright. No browser is downloaded."""

import os
import shutil
import time

import pytest

CHROMIUM_PATH = shutil.which("chromium")
TIMEOUT_MS = 60_000

requires_chromium = pytest.mark.skipif(not CHROMIUM_PATH, reason="Chromium is not installed")


class Browser:
    """A context manager for one tab, whose profile and downloads are in `directory`. Only one can be open at a time.

    Leaving it asserts that no script has thrown an exception.

    Attributes:
        page: Playwright's `Page`.
    """

    def __init__(self, directory, size=(1280, 720)):
        self.directory, self.size = directory, size
        self.download_directory = directory / "downloads"
        self.script_errors = []

    def __enter__(self):
        self.playwright = pytest.importorskip("playwright.sync_api").sync_playwright().start()
        try:
            self._launch_chromium()
        except BaseException:
            self.playwright.stop()
            raise
        return self

    def __exit__(self, *exception_info):
        try:
            self.page.context.close()
        finally:
            self.playwright.stop()
        assert not self.script_errors

    def _launch_chromium(self):
        is_root = hasattr(os, "geteuid") and os.geteuid() == 0
        context = self.playwright.chromium.launch_persistent_context(
            self.directory / "profile",
            executable_path=CHROMIUM_PATH,
            args=["--disable-gpu", "--disable-quic"],
            chromium_sandbox=not is_root,  # Chromium's sandbox does not start as root.
            viewport=dict(width=self.size[0], height=self.size[1]),
        )
        context.set_default_timeout(TIMEOUT_MS)
        self.page = context.pages[0]
        self.page.on("pageerror", lambda error: self.script_errors.append(error))

    def restart_chromium(self):
        """Quit Chromium and launch it again with the same profile."""
        self.page.context.close()
        self._launch_chromium()

    def open_file(self, path):
        """Load the HTML file `path`, or reload it if it is open."""
        self.page.goto(path.absolute().as_uri())

    def get_text(self, selector):
        return self.page.text_content(selector)

    def wait_until(self, expression):
        """Poll a JavaScript `expression`. Playwright's `wait_for_function` needs `eval`, which the pages forbid."""
        deadline = time.monotonic() + TIMEOUT_MS / 1000
        while not self.page.evaluate(expression):
            assert time.monotonic() < deadline, f"timed out waiting for {expression}"
            self.page.wait_for_timeout(50)

    def press_keys(self, *keys):
        """Press each of `keys`, such as `w`, `Enter` or `Shift+W`."""
        for key in keys:
            self.page.keyboard.press(key)

    def download_file(self, key):
        """Press `key`, and return the path of the download that it starts."""
        with self.page.expect_download() as download:
            self.press_keys(key)
        path = self.download_directory / download.value.suggested_filename
        download.value.save_as(path)
        return path

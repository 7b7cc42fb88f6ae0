import os
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from tests.console.tab import FLAGS, PATIENCE_MS, opened

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
async def chromium():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        message = "The console's tests need `chromium` on PATH. On Debian: apt-get install chromium"
        (pytest.fail if os.environ.get("REQUIRE_SERVICES") == "1" else pytest.skip)(message)
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=program, args=FLAGS) as browser,
    ):
        yield browser


@pytest.fixture
async def tab(chromium, site):
    async with opened(chromium, site) as tab:
        yield tab

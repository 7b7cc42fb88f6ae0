"""The console in a browser, used as a person does: by what things are called."""

import contextlib

from playwright.async_api import expect

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
PATIENCE_MS = 120_000
"""It only ends a test that has already failed."""


class Tab:
    def __init__(self, page, site):
        self.page, self.site = page, site
        self.main, self.dialog = page.get_by_role("main"), page.get_by_role("dialog").last
        self.faults, self.requests, self.origins = [], [], [site.url]
        self.refusals = {(401, "/auth/session")}
        """The statuses and paths that the test expects. The browser logs each as an error."""
        page.on("pageerror", lambda error: self.faults.append(error.stack))
        page.on("console", self._logged)
        page.on("request", self._requested)
        page.on("response", self._answered)

    def _logged(self, message):
        if message.type == "error" and "the server responded with a status" not in message.text:
            self.faults.append(message.text)

    def _requested(self, request):
        self.requests.append(request.url.removeprefix(self.site.url))
        if not request.url.removeprefix("blob:").startswith(tuple(f"{origin}/" for origin in self.origins)):
            self.faults.append(f"A request left for {request.url}")

    def _answered(self, response):
        answer = response.status, response.url.removeprefix(self.site.url).partition("?")[0]
        if response.status >= 400 and answer not in self.refusals:
            self.faults.append(answer)

    async def sign_in(self, user):
        if self.page.url == "about:blank":
            await self.page.goto(self.site.url)
        else:
            await self.press("Sign out")
        await self.page.get_by_label("API key").fill(user.key)
        await self.press("Sign in")
        await expect(self.page.get_by_role("navigation", name="Main", include_hidden=True)).to_be_attached()

    async def visit(self, title):
        await self.page.get_by_role("navigation", name="Main").get_by_role("link", name=title, exact=True).click()
        await self.is_at(title)

    async def is_at(self, title):
        await expect(self.page.get_by_role("heading", level=1)).to_have_text(title)

    async def _front(self):
        return self.dialog if await self.dialog.count() else self.page

    async def press(self, name):
        await (await self._front()).get_by_role("button", name=name, exact=True).click()

    async def follow(self, name):
        await (await self._front()).get_by_role("link", name=name, exact=True).click()

    async def open(self, name):
        """Presses a button that opens a dialog."""
        before = await self.page.get_by_role("dialog").count()
        await self.press(name)
        await expect(self.page.get_by_role("dialog")).to_have_count(before + 1)

    async def confirm(self, name):
        """Presses a button that closes its dialog."""
        dialog = await self.dialog.element_handle()
        await self.press(name)
        await dialog.wait_for_element_state("hidden")

    async def enter(self, fields):
        """By label: text to type, an option's value, or whether a box is ticked."""
        for label, value in fields.items():
            control = (await self._front()).get_by_label(label, exact=True)
            if isinstance(value, bool):
                await control.set_checked(value)
            elif await control.evaluate("control => control.matches('select')"):
                await control.select_option(value)
            else:
                await control.fill(value)

    async def choose_file(self, button, name, text):
        async with self.page.expect_file_chooser() as chooser:
            await self.press(button)
        await (await chooser.value).set_files({"name": name, "mimeType": "text/plain", "buffer": text.encode()})

    async def download(self, role, name):
        async with self.page.expect_download() as started:
            await (await self._front()).get_by_role(role, name=name, exact=True).click()
        return (await (await started.value).path()).read_text()

    async def shows(self, *texts):
        for text in texts:
            await expect(self.page.locator("body")).to_contain_text(text)

    def row(self, text):
        return self.main.get_by_role("row").filter(has_text=text)


@contextlib.asynccontextmanager
async def opened(browser, site, **options):
    """An error in the browser's console, which is where a breach of the content policy goes, fails the test."""
    async with await browser.new_context(**{"locale": "en-US"} | options) as context:
        context.set_default_timeout(PATIENCE_MS)
        yield (tab := Tab(await context.new_page(), site))
        assert tab.faults == []

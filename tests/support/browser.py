"""A browser, as far as cookies go."""

from http.cookies import SimpleCookie

from tests.support.site import User


class Browser(User):
    """It keeps cookies, follows no redirect, and sends the CSRF token once it has signed in."""

    def __init__(self, site):
        super().__init__(site, None)
        self.cookies, self.csrf = {}, None

    def open(self, method, path, body=None, headers=None, **options):
        own = {
            "Cookie": "; ".join(f"{name}={value}" for name, value in self.cookies.items()),
            "X-CSRF-Token": self.csrf,
        }
        given = {name: value for name, value in (own | (headers or {})).items() if value}
        return super().open(method, path, body, given, allow_redirects=False, **options)

    async def call(self, method, path, body=None, **options):
        answer = await super().call(method, path, body, **options)
        for line in answer.headers.getall("set-cookie", ()):
            for name, morsel in SimpleCookie(line).items():
                self.cookies[name] = morsel.value
                if morsel["max-age"] == "0":
                    del self.cookies[name]
        if path == "/auth/session" and method != "DELETE" and answer.status == 200:
            self.csrf = answer["csrf_token"]
        return answer

    def at(self, site):
        """A copy of it, cookies and all, that visits `site`."""
        twin = Browser(site)
        twin.cookies, twin.csrf = dict(self.cookies), self.csrf
        return twin


async def signed_in(user):
    browser = Browser(user.site)
    await browser.ok("POST", "/auth/session", {"key": user.key})
    return browser

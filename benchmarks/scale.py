"""Reports and pages with a million ledger rows and 1,000 tenants, beside a tenth of both and of the rows alone."""

import argparse
import contextlib
import json
import random
import shutil
import statistics
import sys
import tempfile
import time
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from playwright.sync_api import sync_playwright
from sqlalchemy import insert

from benchmarks import servers
from submeter.core.usage import Entry, Holding
from submeter.store.database import Database
from submeter.store.schema import holdings, ledger
from tests.console.tab import FLAGS

KEY = "sk-operator-of-the-benchmark"
DAYS = [f"{datetime.now(UTC):%Y-%m}-{day:02}" for day in range(1, 29)]
SIZES = ((1_000_000, 1000), (100_000, 100), (100_000, 1000))
_LISTS = ("bill", "usage", "tenants", "clusters", "endpoints", "limits", "replicas", "audit")
ROUTES = {
    "manager": ["/admin/bill", "/admin/usage", "/admin/clusters", "/admin/limits", "/v1/models"],
    "operator": [*(f"/admin/{name}?limit=50" for name in _LISTS), "/admin/bill/total", "/admin/usage/total"],
}
_PAGES = ["overview", "catalogue", "clusters", "clusters/own?tenant=team-0000", "endpoints", "limits", "usage", "bills"]
PAGES = {
    "manager": [*_PAGES, "keys", "audit"],
    "operator": [*_PAGES, "usage?by=day", "audit", "tenants", "tenants/team-0000", "machines"],
}
OPEN = """async (page) => {
    const main = document.querySelector("main");
    const open = (page) => new Promise((drawn) => {
        new MutationObserver((_, observer) => main.ariaBusy || drawn(observer.disconnect()))
            .observe(main, {attributeFilter: ["aria-busy"]});
        location.hash = `#/${page}`;
    });
    await open(`nowhere-${Math.random()}`);
    const began = performance.now();
    await open(page);
    main.getBoundingClientRect();
    const ms = performance.now() - began;
    if (main.querySelector("[role=alert]")) throw new Error(main.innerText);
    await open("nowhere");
    return ms;
}"""
"""From following a link until the page has its data and is laid out. It is left again, so that it polls nothing."""


@contextlib.contextmanager
def filled(upstream, rows, tenants):
    """Each tenant has a stopped cluster with an endpoint. On 28 days of this month it ran that, and called two more."""
    names = [f"team-{number:04}" for number in range(tenants)]
    config = {
        "models": [{"name": "model", **servers.remote(upstream), "prices": {"input": "0.1", "output": "0.4"}}],
        "tenants": [{"name": name, "limits": {"units": 1}} for name in names],
        "clusters": [{"name": "own", "model": "model", "tenant": name, "replicas": 0} for name in names],
        "endpoints": [{"name": "own", "cluster": "own", "tenant": name} for name in names],
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.yaml").write_text(json.dumps(config))
        command = [sys.executable, "-m", "submeter", "serve", "--port", "{port}", "--data-dir", folder]
        command += ["--config", f"{folder}/config.yaml"]
        with servers.launch("Submeter", command, "/ready", {"SUBMETER_ADMIN_KEY": KEY}, key=KEY) as server:
            write_ledger(folder, server.call("/admin/clusters")["data"], server.call("/admin/tenants")["data"], rows)
            manager = server.call(f"/admin/tenants/{names[0]}/keys", {"role": "manager"})["key"]
            server.tenant_keys, server.folder = {"manager": manager, "operator": KEY}, folder
            yield server


def write_ledger(folder, clusters, tenants, rows):
    chance = random.Random(0)

    def entry(number):
        tenant, day = chance.choice(tenants), DAYS[number * len(DAYS) // rows]
        who = (tenant["id"], tenant["name"], "key", chance.choice(["chat", "large"]), "model")
        return Entry(f"{number:09}", 0, day, *who, 200, 50, 50, "completed", None, False, "0.1", "0.4")

    hours = [
        Holding(cluster["id"], number, 3_600_000, day, tenant["id"], tenant["name"], "own", "default", 1, 1, "2", "0")
        for cluster, tenant in zip(clusters, tenants, strict=True)
        for number, day in enumerate(DAYS)
    ]
    with contextlib.closing(Database(f"sqlite:///{folder}/submeter.db")) as database:

        def write(table, page):
            fields = [row._asdict() for row in page]
            database.transact(lambda connection: connection.execute(insert(table), fields), "BEGIN IMMEDIATE")

        write(holdings, hours)
        for start in range(0, rows, 20_000):
            write(ledger, map(entry, range(start, start + 20_000)))


def call_ms(site, role, path):
    began = time.perf_counter()
    site.call(path, key=site.tenant_keys[role])
    return 1000 * (time.perf_counter() - began)


def signed_in(browser, site, role):
    page = browser.new_context().new_page()
    page.goto(site.url)
    page.get_by_label("API key").fill(site.tenant_keys[role])
    page.keyboard.press("Enter")
    page.get_by_role("heading", name="Overview").wait_for()
    page.evaluate(OPEN, "overview")
    return page


def compare(name, timers, rounds):
    """The servers take turns, so that noise falls on them alike. The first round is not counted."""
    times = [[timer() for timer in timers] for _ in range(rounds + 1)][1:]
    full, *tenths = map(statistics.median, zip(*times, strict=True))
    print(f"{name:45} {full:7.1f} ms", *(f"{full / tenth:5.2f}x" for tenth in tenths), flush=True)


def time_routes(sites, rounds):
    for role, paths in ROUTES.items():
        for path in paths:
            compare(f"{role} {path}", [partial(call_ms, site, role, path) for site in sites], rounds)
    compare("operator /admin/bill", [partial(call_ms, site, "operator", "/admin/bill") for site in sites], 5)


def time_pages(sites, rounds):
    with sync_playwright() as playwright:
        for role, places in PAGES.items():
            with playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS) as browser:
                pages = [signed_in(browser, site, role) for site in sites]
                for place in places:
                    compare(f"{role} #/{place}", [partial(page.evaluate, OPEN, place) for page in pages], rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        upstream = stack.enter_context(servers.instant_upstream(None))
        sites = [stack.enter_context(filled(upstream, *size)) for size in SIZES]
        time_routes(sites, options.rounds)
        time_pages(sites, options.rounds)


if __name__ == "__main__":
    main()

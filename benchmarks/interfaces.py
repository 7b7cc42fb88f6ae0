"""Features that take a file, through the CLI and the console, at a usual size and at ten times that.

The upstream answers at once, so no model is in the figures. CPU time is that of all processes together.
"""

import argparse
import contextlib
import csv
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb
import openpyxl
import psutil
from playwright.sync_api import sync_playwright

from benchmarks import scale, servers
from tests.console.tab import FLAGS

WORDS = "my new card has not arrived yet and the transfer to Zürich was declined twice, so please refund it"
QUERY = "PROMPT 'Summarise: {review}' OPTIONS (max_new_tokens=8) USING model GIVEN SELECT * FROM reviews"
DRAWN = "new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)))"


def sentences(count, words=20):
    chance = random.Random(0)
    return (" ".join(chance.choices(WORDS.split(), k=words)) for _ in range(count))


def write_lines(name, lines):
    Path(name).write_text("".join(f"{line}\n" for line in lines))
    return name


def write_table(suffix, count):
    name, columns = f"reviews.{suffix}", ("id", "stars", "price", "day", "review")
    rows = [(n, n % 5 + 1, n % 997 / 4, f"2026-03-{n % 28 + 1:02}", text) for n, text in enumerate(sentences(count))]
    if suffix == "xlsx":
        sheet = (book := openpyxl.Workbook(write_only=True)).create_sheet()
        for row in [columns, *rows]:
            sheet.append(row)
        book.save(name)
        return name
    with Path("reviews.csv").open("w", newline="") as file:
        csv.writer(file).writerows([columns, *rows])
    if suffix != "csv":
        duckdb.execute(f"COPY (FROM 'reviews.csv') TO '{name}'")
    return name


def write_batch(count):
    bodies = ({"model": "model", "messages": [{"role": "user", "content": text}]} for text in sentences(count, 100))
    line = {"method": "POST", "url": "/v1/chat/completions"}
    return write_lines("in.jsonl", (json.dumps(line | {"custom_id": str(n), "body": b}) for n, b in enumerate(bodies)))


def submeter(*words):
    ended = subprocess.run([sys.executable, "-m", "submeter", *words], check=False, capture_output=True, text=True)
    if ended.returncode:
        raise SystemExit(ended.stderr)
    return ended.stdout.strip()


def cpu_s():
    total = sum(psutil.Process().cpu_times()[:4])
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


class Stopwatch:
    def __enter__(self):
        self.cpu_s, self.wall_s = cpu_s(), time.perf_counter()

    def __exit__(self, *_):
        self.wall_s, self.cpu_s = time.perf_counter() - self.wall_s, cpu_s() - self.cpu_s


class Cases:
    """Each makes its data, and times what the user waits for. Files are in the current folder."""

    def __init__(self, server, upstream, page):
        self.server, self.upstream, self.page, self.timed = server, upstream, page, Stopwatch()
        self.batches = {}

    def cli(self, *words, role="team"):
        return submeter("--url", self.server.url, "--key", self.server.tenant_keys[role], *words)

    def timed_cli(self, *words, role="team"):
        with self.timed:
            return self.cli(*words, role=role)

    def upload(self, rows, suffix):
        self.timed_cli("files", "upload", write_table(suffix, rows))

    def prompt(self, replies, *more):
        query = f"{QUERY} WHERE stars <= 2 ORDER BY day DESC, price LIMIT {replies}"
        self.timed_cli("prompt", query, "--dataset", write_table("csv", 10 * replies), *more)

    def batch(self, lines):
        self.batches[lines] = self.timed_cli("batch", "submit", write_batch(lines), "-o", "out.jsonl")

    def embed(self, lines):
        self.timed_cli("embed", write_lines("texts.txt", sentences(lines)), "-o", "vectors.jsonl")

    def check(self, lines):
        examples = (json.dumps({"prompt": text, "completion": text[:80]}) for text in sentences(lines, 60))
        job = self.timed_cli("tune", write_lines("examples.jsonl", examples), "-m", "base", "--detach")
        self.cli("jobs", "cancel", job)

    def apply(self, count):
        names = [f"team-{count}-{number}" for number in range(count)]
        lines = ["tenants:", *(f"  - {{name: {name}, limits: {{units: 1}}}}" for name in names)]
        lines += ["clusters:", *(f"  - {{name: own, model: model, tenant: {name}, replicas: 0}}" for name in names)]
        lines += ["endpoints:", *(f"  - {{name: own, cluster: own, tenant: {name}}}" for name in names)]
        self.timed_cli("apply", "-y", "-f", write_lines("config.yaml", lines), role="operator")

    def backup(self, rows):
        with scale.filled(self.upstream, rows, rows // 1000) as site, self.timed:
            submeter("backup", "backup.zip", "--data-dir", site.folder)

    def start(self, tenants):
        with contextlib.ExitStack() as stack, self.timed:
            more = {"tenants": [{"name": f"team-{number}"} for number in range(tenants)]}
            stack.enter_context(servers.submeter(servers.remote(self.upstream), more=more))

    def choose(self, button, name):
        with self.page.expect_file_chooser() as chooser:
            self.page.get_by_role("button", name=button, exact=True).click()
        chooser.value.set_files(name)

    def visit(self, place):
        self.page.evaluate("location.hash = '#/nowhere'")
        self.until("document.title.startsWith('Page not found')")
        self.page.evaluate(f"location.hash = '#/{place}'")
        self.until("!document.title.startsWith('Page not found')")

    def until(self, condition):
        self.page.wait_for_function(f"() => {condition}", polling=20, timeout=300_000)
        self.page.evaluate(DRAWN)

    def shows(self, selector, text):
        self.until(f"[...document.querySelectorAll('{selector}')].some((each) => each.textContent.includes('{text}'))")

    def console_upload(self, rows):
        name = write_table("csv", rows)
        self.visit("prompt")
        with self.timed:
            self.choose("Upload", name)
            self.shows(".note", f"{rows:,} rows")

    def console_prompt(self, replies):
        self.cli("files", "upload", write_table("csv", 10 * replies))
        self.visit("prompt")
        self.page.get_by_label("Query").fill(f"{QUERY} WHERE stars <= 2 LIMIT {replies}")
        self.shows("[role=status]", f"{replies} replies")
        with self.timed:
            self.page.get_by_role("button", name="Run").click()
            self.shows(".card-header button:enabled", "Download CSV")

    def console_embed(self, lines):
        name = write_lines("texts.txt", sentences(lines))
        self.visit("embeddings")
        with self.timed:
            self.choose("Open a text file", name)
            self.until("!document.getElementById('texts').value.startsWith('Where')")
            self.page.locator("button.primary").click()
            self.shows(".note", f"{lines:,} texts")

    def console_reply(self, tokens):
        self.visit("playground")
        self.page.get_by_label("Max tokens").fill(str(tokens))
        self.page.get_by_label("Message").fill(f"Say {tokens} words.")
        with self.timed:
            self.page.keyboard.press("Enter")
            self.shows(".reply .note", "tokens/s")

    def console_batch(self, lines):
        batch = self.batches.get(lines) or self.cli("batch", "submit", write_batch(lines), "-o", "out.jsonl")
        with self.timed:
            self.visit(f"batches/{batch}")
            self.shows("td", "Hello")


CASES = [
    ("Start to ready", "tenants", 100, Cases.start),
    *((f"Upload {kind}", "rows", 20_000, Cases.upload, kind) for kind in ("csv", "xlsx", "jsonl", "parquet")),
    ("PROMPT, exported", "replies", 400, Cases.prompt, "-o", "rows.csv"),
    ("PROMPT, printed", "replies", 400, Cases.prompt),
    ("Batch, submit to output", "lines", 1000, Cases.batch),
    ("Embed", "lines", 1000, Cases.embed),
    ("Console: upload csv", "rows", 20_000, Cases.console_upload),
    ("Console: PROMPT", "replies", 50, Cases.console_prompt),
    ("Console: embed", "lines", 1000, Cases.console_embed),
    ("Console: streamed reply", "tokens", 500, Cases.console_reply),
    ("Console: a batch's page", "lines", 1000, Cases.console_batch),
    ("Check a training file", "lines", 1000, Cases.check),
    ("Apply", "tenants", 100, Cases.apply),
    ("Backup", "ledger rows", 20_000, Cases.backup),
]


def report(cases, name, unit, size, case, *more):
    times = []
    for count in (size, 10 * size):
        case(cases, count, *more)
        times.append((cases.timed.wall_s, cases.timed.cpu_s))
    (usual, usual_cpu), (large, large_cpu) = times
    figures = f"{usual:6.2f} s {large:6.2f} s {large / usual:5.1f}x   CPU {usual_cpu:5.2f} s {large_cpu:5.2f} s"
    print(f"{name:25} {size:6,} {unit:12} {figures}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="run the cases whose names hold one of these")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="it checks the training file")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        upstream = stack.enter_context(servers.instant_upstream(None))
        embedder = {"name": "embed", "kind": "embedding", **servers.remote(upstream)}
        more = {
            "models": [embedder, {"name": "base", "source": options.model}],
            "clusters": [{"name": "embed", "model": "embed"}],
            "endpoints": [{"name": "embed", "cluster": "embed", "shared": True}],
        }
        server = stack.enter_context(servers.submeter(servers.remote(upstream), more=more))
        chromium = stack.enter_context(sync_playwright()).chromium
        browser = stack.enter_context(chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS))
        cases = Cases(server, upstream, scale.signed_in(browser, server, "team"))
        stack.enter_context(contextlib.chdir(stack.enter_context(tempfile.TemporaryDirectory())))
        print(f"{'':25} {'Usual size':19} {'Usual':>8} {'Tenfold':>8} {'Ratio':>6}")
        for word in ("--help", "quota"):
            cases.timed_cli(word)
            print(f"submeter {word:36} {cases.timed.wall_s:6.2f} s{'':19}CPU {cases.timed.cpu_s:5.2f} s")
        for name, *case in CASES:
            if not options.only or any(part in name for part in options.only):
                report(cases, name, *case)


if __name__ == "__main__":
    main()

"""Run it under scripts/isolated.sh, where it can mount a small disk. The models must have been downloaded."""

import argparse
import asyncio
import contextlib
import random
import signal
import sqlite3
import subprocess
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil

from tests.soak.load import Load
from tests.support.batches import results
from tests.support.site import MINILM, SMOL, User, as_command, config_for, remote, with_embedder
from tests.support.upstream import Upstream


class Trial:
    def __init__(self, folder, upstream, chance):
        self.folder, self.chance, self.faults, self.megabytes = folder, chance, Counter(), []
        self.config = with_embedder(config_for({"source": SMOL}), {"source": MINILM})
        self.config["models"].append({"name": "scripted", **remote(upstream)})
        self.config["clusters"].append({"name": "scripted", "model": "scripted"})
        cache = {"mode": "standard"}
        self.config["endpoints"].append({"name": "scripted", "cluster": "scripted", "shared": True, "cache": cache})
        self.team, self.server = User(None, None), contextlib.AsyncExitStack()

    async def start(self):
        self.site = self.team.site = await self.server.enter_async_context(as_command(self.folder, self.config))

    async def restart(self, how):
        self.site.process.send_signal(how)
        await self.site.process.wait()
        await self.server.aclose()
        await self.start()

    async def harm_replica(self, how):
        for worker in self.chance.sample(workers := self.site.workers(), min(len(workers), 1)):
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.send_signal(how)

    async def fill_disk(self):
        with contextlib.suppress(OSError), (self.folder / "filler").open("wb", 0) as filler:
            while True:
                filler.write(bytes(2**22))
        await asyncio.sleep(10)
        (self.folder / "filler").unlink()

    async def suffer(self, seconds):
        """The server is left running in the second half, to show whether its memory grows."""
        faults = {"killed replica": partial(self.harm_replica, signal.SIGKILL), "full disk": self.fill_disk}
        faults["frozen replica"] = partial(self.harm_replica, signal.SIGSTOP)
        restarts = {f"server {how.name}": partial(self.restart, how) for how in (signal.SIGKILL, signal.SIGTERM)}
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            await asyncio.sleep(self.chance.uniform(10, 25))
            name, fault = self.chance.choice([*(faults | (restarts if left > seconds / 2 else {})).items()])
            self.faults[name] += 1
            await fault()
            if left < seconds / 2:
                self.megabytes.append(round(psutil.Process(self.site.process.pid).memory_info().rss / 1e6))


async def check(trial, load):
    await trial.site.cluster_is("ready again")
    for name, text in load.files.items():
        assert (await trial.team.call("GET", f"/v1/files/{name}/content")).text == text
    for name, count in load.batches.items():
        good, bad = await results(trial.team, SimpleNamespace(id=name))
        assert ([each["custom_id"] for each in good], bad) == (list(map(str, range(count))), [])
        for answer in (each["response"] for each in good):
            told = answer["body"]["usage"]
            load.acknowledged[answer["request_id"]] = told["prompt_tokens"], told["completion_tokens"]
    used = await trial.team.settled()
    with contextlib.closing(sqlite3.connect(trial.folder / "submeter.db")) as database:
        ledger = {
            name: tuple(rest)
            for name, *rest in database.execute("SELECT id, prompt_tokens, completion_tokens FROM ledger")
        }
        sums = dict(database.execute("SELECT endpoint, sum(allowance_tokens) FROM ledger GROUP BY 1"))
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert not {name: told for name, told in load.acknowledged.items() if ledger.get(name) != told}
    assert used == sum(sums.values()) == await trial.site.ledger("team", "allowance_tokens")
    assert sums["scripted"] <= load.generated and max(tokens for _, tokens in ledger.values()) <= 32
    assert 500 not in load.statuses
    print(
        f"{len(ledger):,} requests in the ledger, and all {len(load.acknowledged):,} acknowledged ones as acknowledged"
    )


async def main(folder, minutes, seed):
    async with Upstream().running() as upstream:
        trial = Trial(folder, upstream, chance := random.Random(seed))
        async with trial.server:
            await trial.start()
            await trial.site.ready()
            trial.team.key = (await trial.site.tenant("team", daily_tokens=10**9, requests_per_minute=10**6)).key
            load = Load(trial.team, chance)
            upstream.script = load.script
            clients = [(partial(load.chat, "chat"), 2), (load.embed, 1), (load.batch, 10)]
            tasks = [
                asyncio.create_task(load.keep(*each)) for each in clients + [(partial(load.chat, "scripted"), 0.1)] * 3
            ]
            await trial.suffer(60 * minutes)
            for task in tasks:
                assert task.cancel(), task.exception()
            print(f"Faults: {dict(trial.faults)}\nAnswers: {dict(load.statuses)}\nServer MB: {trial.megabytes}")
            await check(trial, load)
    strays = [each.cmdline() for each in psutil.process_iter() if "submeter." in " ".join(each.cmdline())]
    assert not strays, strays


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as disk:
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=300M", "tmpfs", disk], check=True)
        try:
            asyncio.run(main(Path(disk), options.minutes, options.seed))
        finally:
            subprocess.run(["umount", "--lazy", disk], check=True)

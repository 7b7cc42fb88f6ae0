"""A team's whole way through the console, with a scripted shared model and a tiny one to tune."""

import csv
import io
import json
import re
import time
from decimal import Decimal

import pytest
from playwright.async_api import expect

from tests.support.site import User, config_for, in_process, remote
from tests.support.tuning import jsonl, pairs

TUNED = "ft:tiny:intents:v1"


@pytest.fixture
async def site(tmp_path, upstream, tiny):
    config = config_for(remote(upstream) | {"prices": {"input": 1000, "output": 2000}})
    config["models"].append({"name": "tiny", "source": str(tiny), "precision": "exact"})
    config["shapes"] = [{"name": "default", "price_per_hour": 3600, "memory_gb": 0}]
    async with in_process(tmp_path, config, time.time) as running:
        yield await running.ready()


async def say(tab, text):
    await tab.enter({"Message": text})
    await tab.press("Send")


async def test_from_a_new_tenant_to_its_bill(tab, site):
    await tab.sign_in(site.operator)
    await tab.visit("Tenants")
    await tab.open("Create tenant")
    await tab.enter({"Name": "support", "Daily tokens": "12"})
    await tab.confirm("Create tenant")
    await tab.is_at("support")
    await tab.open("Create key")
    await tab.enter({"Name": "ada", "Role": "manager"})
    await tab.confirm("Create key")
    manager = User(site, await tab.dialog.locator("pre").inner_text())
    await tab.confirm("Close")

    await tab.sign_in(manager)
    await tab.visit("Limits")
    await tab.open("Request an increase")
    await tab.enter({"Units": "2", "Reason": "Launch"})
    await tab.confirm("Send the request")
    await tab.sign_in(site.operator)
    await tab.visit("Limits")
    await tab.row("Launch").get_by_role("button", name="Approve").click()
    await tab.confirm("Approve")
    await tab.shows("No pending requests", "0 of 2 units")
    await tab.sign_in(manager)

    await tab.visit("Playground")
    await tab.enter({"Max tokens": "12", "Temperature": "0"})
    await say(tab, "Hello")
    await tab.shows("12 out", "12 of 12 tokens used")
    tab.refusals.add((429, "/v1/chat/completions"))
    await say(tab, "More")
    await expect(tab.main.get_by_role("alert")).to_contain_text(re.compile("12.*max_tokens"))

    await tab.visit("Fine-tuning")
    await tab.open("Create job")
    await tab.choose_file("Upload", "intents.jsonl", jsonl(pairs(40)))
    await expect(tab.dialog.get_by_label("Examples")).to_have_value(re.compile("file-"))
    await tab.dialog.get_by_text("More settings").click()
    await tab.enter({"Suffix": "intents", "Method": "t-few", "Epochs": "2", "Batch size": "16"})
    await tab.confirm("Start tuning")
    await tab.shows(f"{TUNED} is ready. An endpoint", "4 of 4")
    for curve in ("Loss", "Token accuracy"):
        await tab.main.get_by_role("figure", name=curve).press("ArrowLeft")
        await expect(tab.main.get_by_role("figure", name=curve)).to_contain_text(re.compile(r"Validation\d.*Step 4"))

    await tab.open("Deploy")
    await tab.confirm("Create one")
    await expect(tab.dialog.get_by_role("status", name="Estimate")).to_contain_text("Price per hour3,600.00")
    await tab.enter({"Name": "own"})
    await tab.confirm("Create cluster")
    await expect(tab.dialog.get_by_label("Model", exact=True)).to_have_value(TUNED)
    await tab.enter({"Name": "intents", "Response cache": True, "Keyword filter": "Zephyr"})
    await tab.confirm("Create endpoint")
    await tab.is_at("intents")
    await site.cluster_is("ready", "own")

    await tab.follow("Try intents")
    await tab.is_at("Playground")
    await tab.enter({"Max tokens": "4", "Temperature": "0"})
    await say(tab, "Is ab 1 fine?")
    await tab.shows("Cache miss")
    await tab.press("Send again")
    await tab.shows("Cache hit")
    tab.refusals.add((400, "/v1/chat/completions"))
    await say(tab, "Zephyr")
    await expect(tab.main.get_by_role("alert")).to_contain_text("a word that this endpoint blocks")

    await tab.visit("Custom models")
    await tab.open(f"Export {TUNED}")
    assert json.loads(await tab.download("link", "adapter_config.json"))["peft_type"] == "IA3"
    await tab.confirm("Close")

    await tab.visit("Bills")
    await expect(tab.row("base output").filter(has_text="Endpoint chat")).to_contain_text("0.024")
    await expect(tab.row("Cluster own")).to_contain_text("3,600.00")
    lines = list(csv.DictReader(io.StringIO(await tab.download("link", "Download CSV"))))
    assert [Decimal(line["amount"]) > 0 for line in lines if line["cluster"] == "own"] == [True]

    await tab.sign_in(site.operator)
    await tab.visit("Machines")
    await tab.row("support").get_by_role("button", name="Log").click()
    await expect(tab.dialog).to_contain_text("Log of a replica of own")

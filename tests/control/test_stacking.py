"""Which custom models may share a cluster in the example catalogue, with a tiny model in the place of each real one."""

import aiohttp
import pytest
import transformers

from submeter.cli.config import read_config
from tests.control.test_dedicated import ORACLE, create
from tests.support.adapters import random_adapter
from tests.support.site import MINILM, Clock, in_process

COMMAND, COMMAND_R, LLAMA = "cohere.command", "cohere.command-r-16k", "meta.llama-3.1-70b-instruct"


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("adapters")
    for method in ("lora", "t-few"):
        random_adapter(transformers.AutoModelForCausalLM.from_pretrained(tiny), folder / method, method)
    return folder


@pytest.fixture(scope="module")
async def site(tmp_path_factory, tiny):
    config = read_config(ORACLE)
    for model in config["models"]:
        model |= {"engine": "builtin", "url": None, "source": MINILM if model.get("kind") else str(tiny)}
    async with in_process(tmp_path_factory.mktemp("oracle"), config, Clock()) as running:
        yield running


@pytest.fixture
async def team(site):
    limits = {shape["limit"]: 2 for shape in read_config(ORACLE)["shapes"]}
    return await site.tenant(role="manager", limits=limits)


def upload(team, base, folder):
    form = aiohttp.FormData({"model": base})
    for field, name in (("config", "adapter_config.json"), ("weights", "adapter_model.safetensors")):
        form.add_field(field, (folder / name).read_bytes(), filename=name)
    return team.call("POST", "/v1/custom-models", data=form)


def endpoint(team, name, model):
    return create(team, "endpoints", name, cluster="own", model=model)


async def test_t_few_models_stack_on_command_and_another_bases_do_not(team, adapters):
    *stacked, foreign = [
        (await upload(team, base, adapters / "t-few"))["name"] for base in (COMMAND, COMMAND, COMMAND_R)
    ]
    await team.ok("POST", "/admin/clusters", {"name": "own", "model": COMMAND})
    served = dict(zip(("plain", "one", "two"), [COMMAND, *stacked], strict=True))
    for name, model in served.items():
        assert (await endpoint(team, name, model)).status == 200
        assert (await team.chat(model=name, max_tokens=1)).status == 200
    assert (await endpoint(team, "foreign", foreign)).code == (409, "base_model_mismatch")


@pytest.mark.parametrize(("base", "method"), [(COMMAND_R, "t-few"), (LLAMA, "lora")])
async def test_a_model_that_is_not_stackable_shares_its_cluster_only_with_its_aliases(team, adapters, base, method):
    one, two = [(await upload(team, base, adapters / method))["name"] for _ in range(2)]
    await team.ok("POST", "/admin/clusters", {"name": "own", "model": base, "replicas": 0})
    assert [(await endpoint(team, name, one)).status for name in ("one", "alias")] == [200, 200]
    for other in (two, base):
        assert (await endpoint(team, "other", other)).code == (409, "not_stackable")
        assert (await team.call("PATCH", "/admin/endpoints/alias", {"model": other})).code == (409, "not_stackable")
    await team.ok("DELETE", "/admin/endpoints/alias")
    assert (await team.ok("PATCH", "/admin/endpoints/one", {"model": two}))["model"] == two


@pytest.mark.parametrize(
    ("base", "method"),
    [
        (COMMAND, "lora"),
        (LLAMA, "t-few"),
        ("cohere.command-r-plus", "t-few"),
        ("meta.llama-3.1-405b-instruct", "lora"),
        ("cohere.embed-english-v3.0", "lora"),
    ],
)
async def test_a_method_that_the_base_does_not_offer_makes_no_custom_model(team, adapters, base, method):
    assert (await upload(team, base, adapters / method)).code == (400, "not_tunable")

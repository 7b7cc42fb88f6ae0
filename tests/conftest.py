import gc
import os

import pytest
from hypothesis import settings

from submeter.core.hub import clamp_hub_timeouts
from tests.support.interpreter import enable_triton_interpreter_without_gpu
from tests.support.site import MINILM, SMOL, Clock, as_command, config_for, in_process, remote, with_embedder
from tests.support.upstream import Upstream

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
settings.load_profile("seeded")


# Before torch is imported: its threads would spin on a core that another worker needs.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("GOMP_SPINCOUNT", "1000")
os.environ.update(clamp_hub_timeouts(os.environ))  # huggingface_hub reads them on import.
enable_triton_interpreter_without_gpu()
# Hundreds of processes are started, and each would compile Submeter's sources again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Groups and orders the tests for `--dist loadgroup --no-loadscope-reorder`.

    A file stays with one worker, for its fixtures' sake, and so do all the users of `smol`. The first group compiles
    the kernels into the shared cache, while the other workers run the files that need no model.
    """
    groups = {}
    for item in items:
        if not item.get_closest_marker("xdist_group"):
            name = "smol" if "smol" in item.fixturenames else item.nodeid.partition("::")[0]
            item.add_marker(pytest.mark.xdist_group(name))
        groups.setdefault(item.get_closest_marker("xdist_group").args[0], []).append(item)

    def turn(name):
        return (
            name != "kernels",
            any({"smol", "tiny"} & set(item.fixturenames) for item in groups[name]),
            name != "smol",
        )

    items[:] = [item for name in sorted(groups, key=turn) for item in groups[name]]
    gc.freeze()  # Otherwise each full collection searches all of torch, transformers and the clients.


def pytest_unconfigure():
    gc.unfreeze()  # Triton's bindings report frozen objects as leaks at exit.


@pytest.fixture(scope="session", autouse=True)
def cache_dir(tmp_path_factory, pytestconfig):
    """Keeps the tests away from a real installation on the same machine. All runs share the compiled kernels."""
    folder = pytestconfig.cache.mkdir("submeter")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("SUBMETER_")]:
            patch.delenv(name)
        patch.setenv("SUBMETER_DATA_DIR", str(tmp_path_factory.mktemp("data")))
        patch.setenv("SUBMETER_CACHE_DIR", str(folder))
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        yield folder


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
async def upstream():
    async with Upstream().running() as running:
        yield running


@pytest.fixture
async def site(tmp_path, upstream, clock):
    """A server whose shared endpoint `chat` fronts `upstream`."""
    async with in_process(tmp_path, config_for(remote(upstream)), clock) as running:
        yield await running.ready()


@pytest.fixture(scope="session")
async def smol(tmp_path_factory, cache_dir):
    """The real command, with real models behind `chat` and `embed`."""
    config = with_embedder(config_for({"source": SMOL}), {"source": MINILM})
    async with as_command(tmp_path_factory.mktemp("smol"), config) as running:
        yield await running.ready()


@pytest.fixture
async def embedding_site(tmp_path, upstream, clock, smol):
    """Like `site`, with the real embedding model behind `embed` too."""
    embedder = {"engine": "remote", "url": f"{smol.url}/v1", "source": "embed", "api_key_env": "EMBEDDER_KEY"}
    config = with_embedder(config_for(remote(upstream)), embedder)
    async with in_process(tmp_path, config, clock, EMBEDDER_KEY=smol.operator.key) as running:
        yield await running.ready()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from tests.support.models import tiny_model  # Most tests need no torch.

    tiny_model(folder := tmp_path_factory.mktemp("tiny"), max_position_embeddings=16384)
    return folder

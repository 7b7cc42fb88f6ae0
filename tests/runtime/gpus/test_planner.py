from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from submeter.control.starter import STARTER_MODEL, choose_starter_model
from submeter.core.records import Facts, Model
from submeter.core.resources import Need
from submeter.runtime.gpus.estimates import build_gpu_request
from submeter.runtime.gpus.planner import Candidate, plan_allocations
from submeter.runtime.gpus.resources import Gpu, GpuLease
from tests.support.gpus import FACTS_BY_SOURCE

UNIT = Need(cpus=1, gpus=1, memory_gb=0)


def build_request(source, need=None, for_training=False, exclusive=False, **fields):
    fields = {"facts": FACTS_BY_SOURCE.get(source), "kind": "embedding" if source == "minilm" else "chat"} | fields
    model = Model(id="", created_at="2030-01-01T00:00Z", name=source, source=source, **fields)
    return build_gpu_request(model, need, GpuLease(for_training, exclusive))


def build_gpus(*sizes_gb):
    return [Gpu(str(index), total_gb, runs_kernels=True) for index, total_gb in enumerate(sizes_gb)]


def allocate_batches(gpus, *batches):
    """Each batch is a list of requests that are pending together. Returns a result for each request."""
    results, keys = [], frozenset(gpu.key for gpu in gpus)
    for batch in batches:
        results += plan_allocations(gpus, list(filter(None, results)), [Candidate(each, keys) for each in batch])
    return results


@pytest.mark.parametrize("engine", ["builtin", "vllm", "llama.cpp"])
@pytest.mark.parametrize("source", ["135m", "8b"])
def test_chat_replicas_spread_over_the_gpus(engine, source):
    request = build_request(source, engine=engine)
    results = allocate_batches(build_gpus(*[80] * 8), [request, request], [request])
    assert [each.gpu_ids for each in results] == [("0",), ("1",), ("2",)]


def test_a_lone_replica_gets_cache_for_a_full_batch_and_a_second_still_fits():
    chat = build_request("8b")
    first, embedder, second, third = allocate_batches(build_gpus(80), [chat], [build_request("minilm")], [chat], [chat])
    assert 55 < first.budget_gb <= 56 and embedder.budget_gb < 2.25 and second.budget_gb > 20 and third is None


def test_replicas_that_start_together_divide_the_gpu():
    results = allocate_batches(build_gpus(80), [build_request("8b")] * 4)
    assert [each.budget_gb for each in results] == pytest.approx([20] * 4)


def test_settings_size_the_budget():
    def compute_budget_gb(**fields):
        return allocate_batches(build_gpus(140), [build_request("8b", **fields)])[0].budget_gb

    assert compute_budget_gb(gpu_memory_gb=135) == 135
    assert compute_budget_gb(kv_cache_tokens=8192) == pytest.approx((15 + 1 + 3) / 0.92, abs=0.1)
    assert compute_budget_gb(kv_cache_tokens=8192, precision="exact") == pytest.approx((30 + 2 + 3) / 0.92, abs=0.1)
    assert compute_budget_gb(engine="vllm", arguments=["--gpu_memory_utilization=0.25"]) == 35
    assert build_request("8b", device="cpu") is build_request("8b", engine="vllm", gpus=0) is None


def test_a_model_that_fits_only_in_int8_is_placed_only_with_auto_precision():
    assert allocate_batches(build_gpus(16), [build_request("8b")])[0]
    assert not allocate_batches(build_gpus(16), [build_request("8b", precision="bfloat16")])[0]


def test_facts_from_the_last_release_still_give_a_budget():
    stored = '{"architecture":"llama","parameters":8030261248,"context_tokens":8192,"license":null,"revision":null}'
    facts = Facts.model_validate_json(stored)
    assert allocate_batches(build_gpus(80), [build_request("8b", facts=facts)])[0].budget_gb == pytest.approx(56)
    assert allocate_batches(build_gpus(80), [build_request("8b", facts=facts, engine="vllm")])[0].budget_gb > 74


@pytest.mark.parametrize("sizes_gb", [[7.6], [12], [14], [22.5], [38, 38], [80], [80, 80], [120]])
def test_the_starter_fits_in_bfloat16_on_one_gpu_in_any_start_order(sizes_gb):
    gpus = build_gpus(*sizes_gb)
    source = choose_starter_model(gpus)
    chat, embedder = build_request(source), build_request("minilm")
    for batches in ([[chat, embedder]], [[chat], [embedder]], [[embedder], [chat]]):
        results = {each.request: each for each in allocate_batches(gpus, *batches)}
        assert results[chat].gpu_ids == results[embedder].gpu_ids
        assert results[chat].budget_gb >= build_request(source, precision="bfloat16").minimum_gb


@pytest.mark.parametrize("sizes_gb", [[40], [80], [120], [14, 14], [38, 38]])
@pytest.mark.parametrize("for_training", [False, True])
def test_the_starter_leaves_room_for_a_dedicated_unit(sizes_gb, for_training):
    source = choose_starter_model(gpus := build_gpus(*sizes_gb))
    unit = build_request(source, UNIT, for_training)
    assert all(allocate_batches(gpus, [build_request(source), build_request("minilm")], [unit]))


@pytest.mark.parametrize("gpus", [[], build_gpus(4), [Gpu("0", 80)], [Gpu("0", 80, used_gb=75, runs_kernels=True)]])
def test_the_starter_keeps_the_small_model_without_a_usable_gpu(gpus):
    assert choose_starter_model(gpus) == STARTER_MODEL


def test_the_operators_replicas_win_a_contested_gpu_after_a_restart():
    unit, chat = allocate_batches(build_gpus(24), [build_request("8b", UNIT, True), build_request("8b")])
    assert chat and not unit


REQUESTS = st.builds(
    build_request,
    st.sampled_from(["135m", "8b", "70b", "minilm", "unknown"]),
    need=st.sampled_from([None, None, UNIT, Need(1, 2, 0)]),
    for_training=st.booleans(),
    exclusive=st.booleans(),
    engine=st.sampled_from(["builtin", "vllm", "llama.cpp"]),
    gpu_memory_gb=st.none() | st.floats(0.5, 100),
)
GPUS = st.lists(st.tuples(st.floats(4, 200), st.floats(0, 1), st.sampled_from("ab")), min_size=1, max_size=5)


@given(GPUS, st.lists(st.lists(REQUESTS, max_size=5), max_size=5))
def test_budgets_never_exceed_a_gpu(specs, batches):
    gpus = {
        (machine, str(index)): Gpu(str(index), total_gb, foreign_gb=total_gb * foreign_fraction, machine=machine)
        for index, (total_gb, foreign_fraction, machine) in enumerate(specs)
    }
    allocations = list(filter(None, allocate_batches(list(gpus.values()), *batches)))
    allocated_gb = Counter()
    for allocation in allocations:
        request = allocation.request
        assert len(allocation.keys) == request.gpu_count
        assert request.max_fraction or allocation.budget_gb >= request.minimum_gb - 1e-9
        allocated_gb.update({(allocation.machine, share.gpu_id): share.budget_gb for share in allocation.shares})
        for other in allocations:
            if other is not allocation and other.keys & allocation.keys:
                assert not (request.exclusive or (request.dedicated and other.request.dedicated))
    assert all(allocated_gb[key] <= gpu.usable_gb + 1e-9 for key, gpu in gpus.items())


@pytest.mark.parametrize("arguments", [[], ["--max-model-len", "8192"], ["--max-model-len", "auto"]])
def test_vllm_and_an_embedder_share_a_24_gb_gpu_in_any_start_order(arguments):
    chat, embedder = build_request("8b", engine="vllm", arguments=arguments), build_request("minilm")
    for batches in ([[chat, embedder]], [[chat], [embedder]], [[embedder], [chat]]):
        results = allocate_batches(build_gpus(23.5), *batches)
        assert all(results) and max(each.budget_gb for each in results) > 21


@pytest.mark.parametrize("arguments", [["--max-model-len", "8192"], ["--max-model-len=1", "--max_model_len=8K"]])
def test_max_model_len_overrides_context_tokens_in_the_estimate(arguments):
    expected = build_request("8b", engine="vllm", context_tokens=8192)
    assert build_request("8b", engine="vllm", context_tokens=32_768, arguments=arguments) == expected


def test_an_explicit_vllm_utilization_leaves_no_embedder_reserve():
    request = build_request("8b", engine="vllm", arguments=["--gpu-memory-utilization", "0.98"])
    assert allocate_batches(build_gpus(24), [request])[0].budget_gb == pytest.approx(0.98 * 24)


@pytest.mark.parametrize("file_names", [["a[1].gguf"], ["a-00001-of-00002.gguf", "a-00002-of-00002.gguf"]])
def test_the_budget_of_llama_cpp_covers_a_local_gguf_file(tmp_path, file_names):
    for file_name in file_names:
        with (tmp_path / file_name).open("wb") as sparse_file:
            sparse_file.truncate(2**31 // len(file_names))
    source = str(tmp_path / file_names[0])
    model = Model(id="id", created_at=0, name="gguf", source=source, engine="llama.cpp")
    request = build_gpu_request(model, None, GpuLease())
    assert request.sufficient_gb == 4.5
    assert allocate_batches(build_gpus(24), [request, build_request("8b")])[0].budget_gb >= 4.5

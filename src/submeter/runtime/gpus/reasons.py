"""Explains why a request has no GPU. Tenants read it, so it names no tenant, cluster or machine."""

from collections import defaultdict
from collections.abc import Iterable

from submeter.runtime.gpus.planner import GpuLoad
from submeter.runtime.gpus.resources import GpuRequest

_MAX_MODEL_NAMES = 4


def explain_shortage(request: GpuRequest, loads: Iterable[GpuLoad]) -> str:
    """`loads` are the GPUs that the request may use. The numbers are those of the one that comes nearest."""
    by_machine: dict[str, list[GpuLoad]] = defaultdict(list)
    for load in sorted(loads, key=lambda load: (not load.allows_sharing(request), -load.free_gb)):
        by_machine[load.gpu.machine].append(load)
    bottlenecks = [each[request.gpu_count - 1] for each in by_machine.values() if len(each) >= request.gpu_count]
    if not bottlenecks:
        available_count = max(map(len, by_machine.values()), default=0)
        return f"A replica is waiting for room (GPUs: {request.gpu_count} needed, {available_count} free)."
    load = max(bottlenecks, key=lambda load: (load.allows_sharing(request), load.free_gb))
    gpu, minimum_gb = load.gpu, load.compute_levels(request).minimum_gb
    if not load.allows_sharing(request):
        return (
            f"A replica is waiting for {request.gpu_count} unshared GPU{'s' * (request.gpu_count > 1)}: "
            f"GPU {gpu.id} is in use by {_format_colocated_names(load)}. "
            "The operator can stop those replicas, or add a GPU."
        )
    holders = [f"{load.allocated_gb:.1f} is allocated to {_format_colocated_names(load)}"] * bool(
        load.colocated_requests
    )
    holders += [f"{gpu.foreign_gb:.1f} is used by other processes"] * (gpu.foreign_gb >= 0.05)
    if minimum_gb > gpu.total_gb:
        remedy = "The operator can set a lower `gpu_memory_gb` or cache size, or choose a smaller model."
    elif minimum_gb > gpu.usable_gb:
        remedy = "The operator can stop those processes, or add a GPU."
    else:
        remedy = "The operator can lower the `gpu_memory_gb` of the models there, or add a GPU."
    return (
        f"A replica is waiting for GPU memory: it needs {minimum_gb:.1f} GiB, and GPU {gpu.id} has "
        f"{load.free_gb:.1f} of {gpu.total_gb:.1f} GiB free{f' ({"; ".join(holders)})' if holders else ''}. {remedy}"
    )


def _format_colocated_names(load: GpuLoad) -> str:
    names = sorted(
        {"a dedicated unit" if each.dedicated else f"`{each.model_name}`" for each in load.colocated_requests}
    )
    return ", ".join(names[:_MAX_MODEL_NAMES]) + " and others" * (len(names) > _MAX_MODEL_NAMES)

import pytest

from submeter.control.replica import Duty
from submeter.core.records import Model
from submeter.core.resources import Need


@pytest.mark.parametrize("gpu_count", [0, 1])
def test_pricing_a_shape_changes_the_fingerprint_only_with_gpus(gpu_count):
    model = Model(id="id", created_at=0, name="model", source="source")
    need = Need(cpus=1, gpus=gpu_count, memory_gb=0)
    unpriced, priced = (Duty(model, need, True, is_priced).fingerprint for is_priced in (False, True))
    assert (unpriced != priced) == bool(gpu_count)

import json

import pytest

from submeter.core.errors import InvalidRequest
from submeter.engine.__main__ import describe_model
from submeter.engine.pooling.config import PoolingConfig

CLASSIFIER = {"architectures": ["BertForSequenceClassification"], "hidden_size": 8}


def write_files(directory, files):
    for name, content in files.items():
        (directory / f"{name}.json").parent.mkdir(exist_ok=True)
        (directory / f"{name}.json").write_text(json.dumps(content))
    return directory


def test_a_real_cross_encoder_is_refused_as_a_reranker():
    with pytest.raises(InvalidRequest, match="reranker"):
        describe_model("embedding", "cross-encoder/ms-marco-MiniLM-L6-v2")


@pytest.mark.parametrize(
    "files",
    [
        {"config": CLASSIFIER | {"auto_map": {"AutoModel": "own.Code"}}},
        {"config": CLASSIFIER, "modules": [{"type": "a.Transformer", "path": ""}]},
        {"config": {}, "config_sentence_transformers": {"model_type": "CrossEncoder"}},
        {"config": {"architectures": ["Qwen3ForCausalLM"]}, "modules": [{"type": "a.LogitScore", "path": "1"}]},
    ],
)
def test_each_layout_of_a_cross_encoder_is_refused(tmp_path, files):
    with pytest.raises(InvalidRequest, match="reranker"):
        PoolingConfig.from_directory(write_files(tmp_path, files))


def test_a_bi_encoder_that_was_trained_from_a_classifier_is_accepted(tmp_path):
    files = {"config": CLASSIFIER, "modules": [{"type": "a.Pooling", "path": "1"}], "1/config": {"pooling_mode": "cls"}}
    assert PoolingConfig.from_directory(write_files(tmp_path, files)).pooling_modes == ("cls",)

"""Any encoder that transformers implements, on any device."""

from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel

from submeter.engine.arrays import FloatArray
from submeter.engine.pooling.config import CPU_STEP_TEXTS, CPU_STEP_TOKENS, PoolingConfig
from submeter.engine.pooling.pooler import pool_hidden_states
from submeter.engine.sdpa import select_sdpa_backends


class TorchEncoder:
    def __init__(self, directory: Path, config: PoolingConfig, device_name: str, dtype: torch.dtype) -> None:
        model = AutoModel.from_pretrained(directory, dtype=dtype, use_safetensors=True, trust_remote_code=False)
        model.config.use_cache = False
        self._model, self._config = model.to(device_name).eval(), config
        self._pad_token_id = getattr(model.config, "pad_token_id", None) or 0
        self.weight_bytes = sum(parameter.nbytes for parameter in model.parameters())
        self.precision, self.fallback_reason = str(dtype).removeprefix("torch."), ""
        self.step_tokens, self.step_texts = CPU_STEP_TOKENS, CPU_STEP_TEXTS

    def set_thread_count(self, thread_count: int) -> None:
        if thread_count != torch.get_num_threads():
            torch.set_num_threads(thread_count)

    @torch.inference_mode()
    def embed_texts(self, texts: list[list[int]]) -> FloatArray:
        groups = group_by_length(list(map(len, texts)), self.step_tokens)
        with select_sdpa_backends():
            pooled = torch.cat([self._embed_padded([texts[index] for index in group]) for group in groups])
        embeddings = np.empty(pooled.shape, np.float32)
        embeddings[np.concatenate(groups)] = pooled.cpu().numpy()
        return embeddings

    def _embed_padded(self, texts: list[list[int]]) -> torch.Tensor:
        lengths = np.array(list(map(len, texts)))
        is_token = np.arange(lengths.max()) < lengths[:, None]
        padded_ids = np.full(is_token.shape, self._pad_token_id)
        padded_ids[is_token] = np.concatenate(texts)
        token_ids, mask = torch.from_numpy(np.stack([padded_ids, is_token])).to(self._model.device)
        hidden_states = self._model(input_ids=token_ids, attention_mask=mask).last_hidden_state
        embeddings: torch.Tensor = pool_hidden_states(torch, self._config, hidden_states.float(), mask.float())
        return embeddings


def group_by_length(lengths: list[int], max_padded_tokens: int) -> list[list[int]]:
    """Returns the indexes of the texts of each forward pass, longest first.

    Padding is at most a quarter of a pass, or a sixteenth of `max_padded_tokens`, which costs less than another pass.
    """
    groups: list[list[int]] = []
    token_count = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        token_count += lengths[index]
        padded_count = lengths[groups[-1][0]] * (len(groups[-1]) + 1) if groups else 0
        max_padding = max(padded_count / 4, max_padded_tokens / 16)
        if groups and padded_count <= max_padded_tokens and padded_count - token_count <= max_padding:
            groups[-1].append(index)
        else:
            groups.append([index])
            token_count = lengths[index]
    return groups

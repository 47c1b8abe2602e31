"""Reports the search and attention back ends of a stage's train step."""

from typing import Any

import numpy as np

from tome.jobs.training.job import TrainingJob
from tome.layers import attention
from tome.memory.codec import Codec
from tome.models.config import resolve_precision
from tome.search import backends
from tome.search.devices import DeviceInfo
from tome.tasks.pipeline import IterableDataset


def choose_backends(job: TrainingJob, device: DeviceInfo, key_codec: Codec | None) -> dict[str, str]:
    """Returns the back ends that the step dispatches to on `device`. `key_codec` is None without a memory."""
    names = {"search": "none", "attention": "none"}
    if key_codec:  # the step casts its queries to the type of the keys
        key_dtype = key_codec.empty_array.dtype
        names["search"] = backends.choose_backend(key_dtype, key_dtype, key_codec.width, device)
    if backbone := job.config.get_backbone():
        numerics = resolve_precision(job.config).get_numerics()
        token_count, head_width = _get_token_count(job) or backbone.max_length, backbone.width // backbone.heads
        dtype, has_dropout = numerics.get_dtype(device.platform), numerics.attention_dropout > 0
        names["attention"] = attention.choose_backend(dtype, token_count, head_width, has_dropout, device)
    return names


def _get_token_count(job: TrainingJob) -> int | None:
    """Returns the padded example length. It avoids an iterable dataset, which may first fill a shuffle buffer."""
    is_iterable = isinstance(job.trainer.train_dataset, IterableDataset)
    dataset: Any = job.trainer.validation_dataset if is_iterable else job.trainer.train_dataset
    tokens = getattr(dataset.get_batch(np.arange(job.config.pool_size), 0), "tokens", None) if len(dataset) else None
    return None if tokens is None else tokens.shape[-1]

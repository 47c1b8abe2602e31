"""The base class of the trained linkers."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import jax
import numpy as np
from jaxtyping import Int, Shaped

from tome.catalog.catalog import Catalog
from tome.checkpoints.checkpoint import Checkpoint
from tome.inference.predictor import Predictor
from tome.io.paths import Location
from tome.jobs.linking.files import link_inputs
from tome.linking.linker import Linker, LinkingConfig
from tome.linking.tokens import TokenSequence
from tome.models.config import EncoderConfig
from tome.tasks.batching import pad_to_length, stack_examples
from tome.tasks.markers import get_padded_length

_TOKENS_PER_DEVICE = 2048


class LinkerPredictor[Config: EncoderConfig](Predictor[Config], Linker):
    """A linker loaded from `checkpoint`. `catalog` defaults to the catalog of its training corpus."""

    TASKS: ClassVar[tuple[str, ...]] = ("entity_linking",)
    DEFAULT_THRESHOLD: ClassVar[float]

    def __init__(
        self, checkpoint: Checkpoint, config: Config, *, catalog: Catalog | None = None, threshold: float | None = None
    ) -> None:
        super().__init__(checkpoint, config)
        self.catalog = checkpoint.read_catalog() if catalog is None else catalog
        self.threshold = self.DEFAULT_THRESHOLD if threshold is None else threshold

    def predict_file(self, data: Location) -> Iterator[Any]:
        return link_inputs(LinkingConfig(self, new_names=False), [data])

    def predict_per_word(
        self, function: Callable, tokens: TokenSequence, max_length: int, *features: Shaped[np.ndarray, "tokens ..."]
    ) -> Any:
        """Applies `function(ids, lengths, *features)` to windows of up to `max_length` tokens.

        Returns its outputs at the first token of each word.
        """
        windows = list(tokens.split_windows(max_length))
        lengths = [window.stop - window.start + 2 for window in windows]

        def create_inputs(indices: Int[np.ndarray, "batch"]) -> tuple:
            length, examples = get_padded_length(lengths[indices[0]], max_length), []
            for start, stop, _ in (windows[index] for index in indices):
                ids = pad_to_length(tokens.add_special_tokens(start, stop), length)
                aligned_features = (np.roll(pad_to_length(column[start:stop], length), 1, 0) for column in features)
                examples.append((ids, stop - start + 2, *aligned_features))
            return stack_examples(examples)

        def merge_windows(*outputs: np.ndarray) -> np.ndarray:
            pairs = zip(outputs, windows, strict=True)
            cores = [output[1 + core.start - start : 1 + core.stop - start] for output, (start, _, core) in pairs]
            return np.concatenate(cores)[tokens.first_tokens]

        batch_size = max(1, _TOKENS_PER_DEVICE // max_length)
        return jax.tree.map(merge_windows, *self.map_examples(function, lengths, create_inputs, batch_size, "Tagging"))

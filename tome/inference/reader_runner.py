"""Running a trained model of the TOME family over examples."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Bool, Float, Int

from tome.catalog.catalog import Catalog
from tome.checkpoints.checkpoint import Checkpoint, check_encoder
from tome.errors import TomeError
from tome.inference.predictor import Predictor
from tome.inference.trace_cache import call_with_trace_cache
from tome.io.paths import Location
from tome.linking.linker import Linker
from tome.memory import Memory
from tome.memory.shard import RowIds
from tome.memory.table import ShuffledColumn, load_table
from tome.models.batch_tome import BatchTome
from tome.models.config import build_abstract_model
from tome.models.family import READER_CONFIG_CLASSES, AnyReaderConfig, ReaderModel
from tome.models.tome import TomeConfig
from tome.models.weights import bind_weights
from tome.progress import create_progress_bar
from tome.tasks.examples import Example
from tome.tasks.finetuning.encoder import EncodedExample, ExampleEncoder
from tome.tasks.finetuning.neighbors import NeighborFinder
from tome.tasks.finetuning.task import AnswerType
from tome.tasks.markers import get_padded_length
from tome.training.mesh import create_mesh, get_replicated_sharding
from tome.types import AnyArray, Batch, MlmTargets, Retrieval, Table, Weights

_BATCH_SIZE = 64  # per device

# The retrieval of each memory layer, the final retrieval, and the logits over classes or tokens.
type BatchOutputs = tuple[tuple[Retrieval, ...], Retrieval | None, Float[AnyArray, "batch choices"]]

jax.export.register_namedtuple_serialization(Retrieval, serialized_name="tome.Retrieval")


class RetrievedRows(NamedTuple):
    """The rows that one query retrieved, by descending attention weight."""

    row: Int[np.ndarray, "k"]
    weight: Float[np.ndarray, "k"]
    entity: Int[np.ndarray, "k"]

    def rank_entities(self) -> list[tuple[int, float]]:
        """Returns `(entity ID, summed weight)` pairs by descending weight."""
        entities, first_indices, inverse = np.unique(self.entity, return_index=True, return_inverse=True)
        probabilities = np.bincount(inverse, self.weight, len(entities))
        order = np.lexsort((first_indices, -probabilities))
        return [(int(entities[index]), min(float(probabilities[index]), 1.0)) for index in order]


class ExampleOutput(NamedTuple):
    """The model's output for one example."""

    encoded: EncodedExample
    read_layers: Callable[[], list[list[RetrievedRows]]]  # indexed by span, then by memory layer; most callers skip it
    final: RetrievedRows  # the final retrieval; empty unless the answer is an entity
    logits: Float[np.ndarray, "choices"]  # over classes or tokens; empty if the answer is an entity


class ReaderRunner(Predictor[AnyReaderConfig]):
    """A trained model and its memory table, on all devices of the job. `table` is None for a model without a memory.

    The keyword arguments are the flags of `tome eval` with the same names.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        config: AnyReaderConfig,
        mesh: Mesh | None = None,
        *,
        memory: Location | None = None,
        no_memory: bool = False,
        memory_rows: int | None = None,
        no_anchoring: bool = False,
        shuffle: ShuffledColumn | None = None,
    ) -> None:
        if no_memory and (memory or memory_rows):
            raise TomeError("--no-memory cannot be combined with --memory or --memory-rows.")
        row_count = 0 if no_memory else memory_rows
        needs_memory = config.memory_role == "reads" or memory or row_count is not None or shuffle
        source = checkpoint.open_memory(memory) if needs_memory else None  # rejects a model that reads no memory
        super().__init__(checkpoint, config, create_mesh() if mesh is None else mesh)
        self._shuffled_column = shuffle or checkpoint.shuffled_column
        self._neighbor_count = config.anchors if isinstance(config, TomeConfig) and not no_anchoring else 0
        self.neighbor_finder: NeighborFinder | None = None
        self.linker: Linker | None = None
        self.table: Table | None = None
        apply_weights = functools.partial(_trace_model, config, self.mesh)
        self._apply_model = jax.jit(apply_weights, static_argnums=0, out_shardings=get_replicated_sharding(self.mesh))
        if source is None:
            self.catalog = checkpoint.read_catalog()
        else:
            self.use(source, None if row_count is None else source.sample(row_count))

    def use(self, memory: Memory, rows: RowIds | None = None) -> None:
        """Switches to `memory`, such as a reopened one after an edit. The sorted IDs `rows` restrict retrieval."""
        check_encoder(memory, self.checkpoint.metadata.encoder, self.checkpoint.stage_directory)
        self._free_table()
        memory = copy.copy(memory)  # an edit through the caller's object must not change the table's row IDs
        self.memory, self.rows = memory, memory.live_rows() if rows is None else rows
        self.tokenizer, self.catalog = memory.tokenizer, memory.catalogue
        name_width, neighbor_count = self.config.reader.name_width, self._neighbor_count
        self.table = load_table(memory, self.rows, self.mesh, shuffled=self._shuffled_column, name_width=name_width)
        self.neighbor_finder = NeighborFinder(memory, self.rows, neighbor_count) if neighbor_count else None

    def set_linker(self, load_linker: Callable[[Catalog], Linker]) -> None:
        self.linker = load_linker(self.catalog)

    def _free_table(self) -> None:
        """Releases `table` before another is loaded. JAX's caches reference host-resident values, so it clears them."""
        host_values, self.table = self.table and self.table.host_values, None
        if host_values:
            jax.clear_caches()

    def get_answerable_mask(self) -> Bool[np.ndarray, "entities"]:
        """Returns a mask, by entity ID, of the entities that have a retrievable row or an embedding."""
        if self.table is None:
            return np.arange(len(self.catalog) + 1) > 0
        return np.bincount(self.memory.entities(self.rows), minlength=len(self.catalog) + 1) > 0

    def compute_outputs(
        self, examples: Sequence[Example], answer_type: AnswerType = "entity"
    ) -> Iterator[ExampleOutput]:
        """Yields one output per example, in order."""
        encoded = self.encode_examples(examples, answer_type)
        batch_size = self.mesh.size * (1 if len(encoded) <= 4 else _BATCH_SIZE)
        with create_progress_bar("Answering", len(encoded), "example") as bar:
            for start in range(0, len(encoded), batch_size):
                chunk = encoded[start : start + batch_size]
                batch = self.build_batch(chunk + chunk[:1] * (batch_size - len(chunk)), answer_type)
                batch = batch if answer_type == "token" else self.add_neighbor_rows(batch)
                outputs = self._apply_model(answer_type, self.weights, self.shard_batch(batch), self.table)
                yield from self.split_outputs(chunk, outputs)
                bar.update(len(chunk))

    def encode_examples(self, examples: Sequence[Example], answer_type: AnswerType) -> list[EncodedExample]:
        encoder = self._create_encoder(answer_type)
        if self.linker:
            encoder = encoder.link_texts(self.linker, [example.text for example in examples])
        return [encoder.encode_example(example) for example in examples]

    def build_batch(self, examples: Sequence[EncodedExample], answer_type: AnswerType) -> Batch:
        """Returns `examples` as the input of `apply_model`, without neighbor rows."""
        encoder = self._create_encoder(answer_type)
        length = get_padded_length(max(example.length for example in examples), encoder.max_length)
        batch = encoder.build_batch(examples, length)
        return _add_token_target(batch) if answer_type == "token" else batch

    def split_outputs(self, examples: Sequence[EncodedExample], outputs: BatchOutputs) -> Iterator[ExampleOutput]:
        """Yields the part of `outputs`, the result of `apply_model`, for each of `examples`."""
        final, logits = jax.device_get(outputs[1:])
        fetch_layers = functools.cache(lambda: jax.device_get(outputs[0]))

        def read_layers(index: int) -> list[list[RetrievedRows]]:
            spans = range(len(examples[index].spans))
            return [[self._extract_rows(layer, index, span) for layer in fetch_layers()] for span in spans]

        for index, example in enumerate(examples):
            rows = self._extract_rows(final, index, 0)
            yield ExampleOutput(example, functools.partial(read_layers, index), rows, np.asarray(logits[index]))

    def check_answer_type(self, answer_type: AnswerType) -> None:
        """Raises `TomeError` if the model has no head for `answer_type`."""
        stage, is_classifier = self.checkpoint.stage_directory, self.config.reader.classes is not None
        if self.config.memory_role == "writes":
            raise TomeError(f"{stage} is a phase-1 model, which reads no memory. Pass a later stage.")
        if answer_type == "class" and not is_classifier:
            raise TomeError(f"{stage} has no classifier. Fine-tune it first, with the task's file in gin/tasks.")
        if answer_type != "class" and is_classifier:
            raise TomeError(
                f"{stage} is a classifier for '{self.checkpoint.task}', which does not support questions. "
                "Use `tome predict` to get its labels."
            )

    def _create_encoder(self, answer_type: AnswerType) -> ExampleEncoder:
        self.check_answer_type(answer_type)
        # Pretraining masks every token of a name, and few names are one token; fine-tuning uses a single mask token.
        is_pretrained = self.checkpoint.task in ("mlm", "related_mlm")
        mask_count = {"entity": 1 + is_pretrained, "token": 1, "class": 0}[answer_type]
        budget, max_length = self.checkpoint.metadata.budget, self.config.reader.backbone.max_length
        return ExampleEncoder(self.tokenizer, self.catalog, budget, max_length, mask_count)

    def add_neighbor_rows(self, batch: Batch) -> Batch:
        return self.neighbor_finder(batch) if self.neighbor_finder else batch

    def _extract_rows(self, retrieval: Retrieval | None, example_index: int, query_index: int) -> RetrievedRows:
        if retrieval is None:
            return RetrievedRows(np.zeros(0, np.int32), np.zeros(0, np.float32), np.zeros(0, np.int32))
        row, weight, entity = (np.asarray(column[example_index, query_index]) for column in retrieval[:3])
        order = np.argsort(-weight, kind="stable")
        order = order[row[order] >= 0]
        return RetrievedRows(row[order] if self.table is None else self.rows[row[order]], weight[order], entity[order])


def _add_token_target(batch: Batch) -> Batch:
    """Makes the first token of each example's answer slot its only MLM target."""
    position, is_valid = batch.mentions.start[:, :1] + 1, batch.targets.is_valid
    return batch._replace(mlm_targets=MlmTargets(position, np.zeros_like(position), is_valid, is_valid))


def _trace_model(
    config: AnyReaderConfig, mesh: Mesh, answer_type: AnswerType, weights: Weights, batch: Batch, table: Table | None
) -> BatchOutputs:
    def apply_weights(weights: Weights, batch: Batch, table: Table | None) -> BatchOutputs:
        return apply_model(build_abstract_model(config), answer_type, weights, batch, table)

    is_exportable = mesh.size == 1 and jax.default_backend() == "cpu" and not (table and table.host_values)
    # `jax.export` rejects host callbacks and some accelerator kernels. The cache key omits the code of a subclass.
    if not is_exportable or type(config) not in READER_CONFIG_CLASSES:
        return apply_weights(weights, batch, table)
    return call_with_trace_cache(apply_weights, f"apply_model {answer_type} {config!r}", weights, batch, table)


def apply_model(
    abstract_model: ReaderModel, answer_type: AnswerType, weights: Weights, batch: Batch, table: Table | None
) -> BatchOutputs:
    model = bind_weights(abstract_model, weights)
    assert not isinstance(model, BatchTome)
    output, reader = model.encode_batch(batch, table), model.reader
    layers = output.retrievals if table is not None else ()  # entity embeddings have no passages to show
    if reader.classifier:
        return layers, None, reader.classifier(output.hidden, batch)
    if answer_type == "token":
        return layers, None, reader.compute_mlm_logits(output.hidden, batch)[:, 0]
    return layers, model.predict_entities(output, batch, table), output.hidden[:, 0, :0]

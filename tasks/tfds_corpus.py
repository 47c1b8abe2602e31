"""Publishes a prepared corpus as a TFDS dataset with one example per passage."""

import dataclasses
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from tome.corpus import Corpus
from tome.errors import TomeError
from tome.io.paths import Location, alias_directory
from tome.io.tfds import get_data_directory, import_tfds
from tome.storage import Directory

if TYPE_CHECKING:
    import tensorflow_datasets as tfds
else:
    tfds = import_tfds()

_NAME_PATTERN = re.compile(r"(?P<name>[a-z][a-z0-9_]*)(:(?P<version>(0|[1-9]\d*)(\.(0|[1-9]\d*)){2}))?")
_PASSAGES_PER_CHUNK = 1024


@dataclasses.dataclass(frozen=True)
class PublishedDataset:
    name: str  # for `tfds.load`
    directory: str  # for `tfds.builder_from_directory`
    examples: int


def publish_corpus(corpus: Corpus, name: str = "tome_corpus", data_dir: Location | None = None) -> PublishedDataset:
    """Writes `corpus` to `data_dir` as `name[:VERSION]`. If that version exists, it must contain the same corpus."""
    if not (match := _NAME_PATTERN.fullmatch(name)):
        raise TomeError(f"Invalid dataset name '{name}'; expected NAME or NAME:VERSION, such as my_corpus:1.2.0.")
    _disable_tensorflow_gpus()
    # TFDS takes the name and the version from the class. It is unregistered, so `tfds.load` reads the files.
    attributes = {"name": match["name"], "VERSION": tfds.core.Version(match["version"] or "1.0.0")}
    cls = type("Named", (CorpusBuilder,), attributes | {"__module__": __name__}, skip_registration=True)
    url = Directory(data_dir or get_data_directory()).url
    with alias_directory(url, create=True) as alias:
        builder = cls(corpus, data_dir=alias)
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
        info = tfds.builder_from_directory(builder.data_dir).info
        stored_fingerprint = info.metadata.get("fingerprint")  # loaded lazily, so read while the alias exists
        directory = url + builder.data_dir.removeprefix(alias)
    if stored_fingerprint != corpus.fingerprint:
        raise TomeError(
            f"{directory} has the fingerprint {stored_fingerprint}, but corpus {corpus.directory} has "
            f"{corpus.fingerprint}; pass a new --name or version."
        )
    return PublishedDataset(f"{builder.name}:{builder.version}", directory, info.splits["train"].num_examples)


def _disable_tensorflow_gpus() -> None:
    try:
        import tensorflow as tf
    except ModuleNotFoundError as error:
        raise TomeError(f"Writing a TFDS dataset requires TensorFlow ({error}); install tome's `tfds` extra.") from None
    tf.config.set_visible_devices([], "GPU")  # reserves the GPU memory for JAX


class _OfflineInfo(tfds.core.DatasetInfo):
    def initialize_from_bucket(self) -> None:
        """Disables TFDS's lookup of a dataset with the same name in Google's bucket."""


class CorpusBuilder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    VERSION = tfds.core.Version("1.0.0")

    def __init__(self, corpus: Corpus, **options: Any) -> None:
        self._corpus = corpus
        super().__init__(**options)

    def _info(self) -> tfds.core.DatasetInfo:
        text, corpus = tfds.features.Text, self._corpus
        integer_features = dict.fromkeys(("start", "end", "token_start", "token_end", "entity_id"), np.int32)
        features = {
            "id": np.int64,
            "document": text(),
            "title": text(),
            "text": text(),
            "tokens": tfds.features.Tensor(shape=(None,), dtype=np.int32),
            "mentions": tfds.features.Sequence({"entity": text(), **integer_features}),
            "group": np.int32,
        }
        metadata = tfds.core.MetadataDict(
            fingerprint=corpus.fingerprint,
            preparation=dataclasses.asdict(corpus.preparation),
            report=dataclasses.asdict(corpus.report),
            special_tokens=dataclasses.asdict(corpus.tokenizer.special),
            vocab_size=corpus.tokenizer.vocab_size,
        )
        return _OfflineInfo(
            builder=self,
            description="Tokenized passages with their entity mentions, prepared by tome.",
            features=tfds.features.FeaturesDict(features),
            metadata=metadata,
            disable_shuffling=True,
        )

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Iterator]:
        (self.data_path / "tokenizer.json").write_bytes(self._corpus.tokenizer.to_bytes())
        return {"train": self._generate_examples()}

    def _generate_examples(self) -> Iterator[tuple[int, dict[str, Any]]]:
        corpus = self._corpus
        for start in range(0, len(corpus), _PASSAGES_PER_CHUNK):
            for index, row in enumerate(corpus.table(start, start + _PASSAGES_PER_CHUNK).to_pylist(), start):
                mentions = {
                    "entity": [corpus.catalogue.get_name(entity) if entity else "" for entity in row["entity"]],
                    "start": row["char_start"],
                    "end": row["char_end"],
                    "token_start": row["start"],
                    "token_end": row["end"],
                    "entity_id": row["entity"],
                }
                fields = {name: row[name] for name in ("document", "title", "text", "tokens")}
                yield index, {"id": index, **fields, "mentions": mentions, "group": corpus.groups[index]}

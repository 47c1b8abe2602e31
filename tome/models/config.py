"""The base classes of model configs, and the registry of custom losses."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import msgspec
from flax import nnx

from tome.errors import TomeError
from tome.layers.transformer import BackboneConfig, Numerics
from tome.search.devices import get_cpu_features
from tome.types import TrainableModel, WeightedMean

# Takes the model, the batch, the memory table or None, and the `nnx.Rngs` of dropout or None.
type LossFunction = Callable[..., WeightedMean]

CUSTOM_LOSSES: dict[str, LossFunction] = {}

_MIN_CPU_BFLOAT16_WIDTH = 256  # the products, which bfloat16 speeds up, are a smaller share of a narrower model


class ModelConfig(ABC):
    """The hyperparameters of a model. Subclasses are frozen dataclasses, which checkpoints store as JSON."""

    model_type: ClassVar[str]  # identifies the model in checkpoints and in the registry
    memory_role: ClassVar[Literal["none", "writes", "reads"]] = "none"  # relation to a stored mention memory
    LOSSES: ClassVar[tuple[str, ...]] = ()  # the keys that `Stage.losses` may weight
    SOURCE_FIELDS: ClassVar[tuple[str, ...]] = ()  # they name pretrained models; a bundle omits their local paths

    @property
    def pool_size(self) -> int:
        """The number of consecutive examples that interact, which a microbatch must not separate."""
        return 1

    @abstractmethod
    def build_model(self, rngs: nnx.Rngs) -> TrainableModel:
        """Returns a module with a method `compute_losses(batch, table, rngs) -> LossOutput`."""

    @abstractmethod
    def get_numerics(self) -> Numerics: ...

    def get_backbone(self) -> BackboneConfig | None:
        """Returns the config of the model's Transformer, or None if it has none."""
        return None


@dataclass(frozen=True)
class StandaloneConfig(ModelConfig):
    """The config of a model outside the TOME family. It also fixes the input layout, which inference must reproduce."""

    numerics: Numerics = Numerics(attention_dropout=0.1)  # BERT's rates; bind `@Numerics()` to apply `Numerics.*`

    # As a class variable of a dataclass, a property that overrides it is stored, which checkpoint format 1 requires.
    if not TYPE_CHECKING:
        pool_size: ClassVar[int] = 1

    def get_numerics(self) -> Numerics:
        return self.numerics


@dataclass(frozen=True)
class EncoderConfig(StandaloneConfig):
    """The config of a Transformer-based model. A warm start initializes each submodule named `backbone`."""

    backbone: BackboneConfig = BackboneConfig()  # the Transformer; a warm start replaces it

    def get_backbone(self) -> BackboneConfig:
        return self.backbone


def build_abstract_model(config: ModelConfig) -> Any:
    """Builds the model of `config` with `jax.ShapeDtypeStruct` leaves, without allocating weights."""
    return nnx.eval_shape(lambda: resolve_precision(config).build_model(nnx.Rngs(0)))


def resolve_precision[Config: ModelConfig](config: Config) -> Config:
    """Replaces the precision 'auto' with 'bfloat16' if that is faster for this model on this CPU."""
    backbone, numerics = config.get_backbone(), config.get_numerics()
    is_wide = backbone is not None and backbone.width >= _MIN_CPU_BFLOAT16_WIDTH
    if not (numerics.precision == "auto" and is_wide and get_cpu_features().has_bfloat16):
        return config
    resolved = dataclasses.replace(numerics, precision="bfloat16")
    return _map_dataclasses(lambda value: resolved if value is numerics else value, config)


def serialize_config(config: ModelConfig) -> dict[str, Any]:
    """Returns the `model` field of checkpoint metadata; `Checkpoint.parse_config` is the inverse."""
    # msgspec leaves a field that a file omits unset, and would omit it again.
    return {"kind": config.model_type, **msgspec.to_builtins(_map_dataclasses(lambda x: x, config))}


def _map_dataclasses(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to `value` and then to its nested dataclasses, and recreates each with all its fields."""
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    value = function(value)
    names = [field.name for field in dataclasses.fields(value) if field.init]
    return dataclasses.replace(value, **{name: _map_dataclasses(function, getattr(value, name)) for name in names})


def register_loss(name: str, compute_loss: LossFunction) -> None:
    """Makes `compute_loss(model, batch, table, rngs)` available to every model as `Stage.losses[name]`."""
    if name in CUSTOM_LOSSES:
        raise TomeError(f"The loss '{name}' is already registered. Choose another name.")
    CUSTOM_LOSSES[name] = compute_loss

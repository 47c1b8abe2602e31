"""Conversion between NNX modules and flat weight dictionaries, the form that is trained, stored and converted."""

from flax import nnx

from tome.types import TrainableModel, Weights


def _format_path(path: tuple[object, ...]) -> str:
    return "/".join(map(str, path))


def get_flat_weights(model: nnx.Module | TrainableModel) -> Weights:
    return {_format_path(path): variable.get_value() for path, variable in nnx.to_flat_state(nnx.state(model))}


def bind_weights[Module](model: Module, weights: Weights) -> Module:
    """Returns a copy of the NNX module `model`, usually an abstract one from `nnx.eval_shape`, that holds `weights`."""
    graph, state = nnx.split(model)
    return nnx.merge(graph, nnx.map_state(lambda path, variable: variable.replace(weights[_format_path(path)]), state))


def cast_kernels(model: nnx.Module, weights: Weights) -> Weights:
    """Casts the kernels of the linear layers of `model` to their activation type, which every call would repeat."""
    dtypes = {
        _format_path((*path, "kernel")): module.dtype
        for path, module in nnx.iter_modules(model)
        if isinstance(module, nnx.Linear) and module.dtype
    }
    return {path: weight.astype(dtypes[path]) if path in dtypes else weight for path, weight in weights.items()}

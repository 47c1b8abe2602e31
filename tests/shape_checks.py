"""Enforces the jaxtyping annotations of `tome` at run time, through jaxtyping's import hook."""

import functools
import inspect
import types
import typing
from pathlib import Path

import jaxtyping

_PACKAGE_DIRECTORY = Path(__file__).parent.parent / "tome"


def install_shape_checks():
    """Hooks the modules that have shape annotations; the others would only gain call overhead."""
    files = [
        file for file in _PACKAGE_DIRECTORY.rglob("*.py", recurse_symlinks=True) if "jaxtyping" in file.read_text()
    ]
    modules = [".".join(file.relative_to(_PACKAGE_DIRECTORY.parent).with_suffix("").parts) for file in files]
    jaxtyping.install_import_hook([name.removesuffix(".__init__") for name in modules], f"{__name__}.check_shapes")


def check_shapes(function):
    """A jaxtyping typechecker for shapes and dtypes only. mypy checks the other annotations."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call_checked(*args, **kwargs):
        for name, value in signature.bind(*args, **kwargs).arguments.items():
            _check_value(name, value, signature.parameters[name].annotation)
        result = function(*args, **kwargs)
        _check_value("return value", result, signature.return_annotation)
        return result

    return call_checked


def _check_value(name, value, annotation):
    annotation = (
        getattr(annotation, "__value__", annotation) if type(annotation) is typing.TypeAliasType else annotation
    )
    if type(value) is tuple and typing.get_origin(annotation) is tuple:
        for item, item_annotation in zip(value, annotation.__args__, strict=False):
            _check_value(name, item, item_annotation)
    elif hasattr(value, "shape") and hasattr(value, "dtype"):
        alternatives = annotation.__args__ if isinstance(annotation, types.UnionType) else (annotation,)
        expected = [_ignore_array_class(option) for option in alternatives if hasattr(option, "dim_str")]
        is_scalar_allowed = value.shape == () and {int, float} & set(alternatives)
        if expected and not is_scalar_allowed and not isinstance(value, tuple(expected)):
            raise TypeError(f"{name} is {value.dtype}{list(value.shape)}, expected {annotation}")


@functools.cache
def _ignore_array_class(annotation):
    """JAX functions also accept NumPy arrays, tracers and abstract shapes."""
    return annotation.dtype[typing.Any, annotation.dim_str]

import dataclasses
import re

import gin
import msgspec

from tome.api import gin_config
from tome.registry import get_model_spec, list_model_types


def get_default(field):
    return field.default_factory() if field.default is dataclasses.MISSING else field.default


def test_gin_configurables_keep_names_fields_and_defaults(assert_snapshot):
    for model_type in list_model_types():
        get_model_spec(model_type)  # registers its config class with gin
    classes = {
        configurable.name: configurable.wrapped
        for _, configurable in gin.config._REGISTRY.items()
        if dataclasses.is_dataclass(configurable.wrapped) and configurable.wrapped.__module__.startswith("tome.")
    }
    defaults = {
        name: {field.name: msgspec.to_builtins(get_default(field)) for field in dataclasses.fields(config_class)}
        for name, config_class in classes.items()
    }
    assert_snapshot("gin_configurables", defaults)


def test_bundled_gin_files_keep_paths_and_macros(assert_snapshot):
    directory = gin_config.BUNDLED_GIN_DIRECTORY
    files = sorted(str(path.relative_to(directory)) for path in directory.rglob("*.gin"))
    macros = re.findall(r"^([A-Z_]+) = (.*)", (directory / "stage.gin").read_text(), re.MULTILINE)
    assert_snapshot("gin_files", {"files": files, "macros": dict(macros)})

"""Finding, loading and validating mmengine configs, and parsing dumped configs without executing them."""

import argparse
import ast
import importlib
import inspect
import os
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mmaction
from mmengine import Config, DictAction, Registry
from mmengine.runner import Runner
from mmengine.utils.dl_utils import set_multi_processing
from torch.utils.data import DataLoader

from .errors import InputError
from .utils.files import StrPath

PACKAGE_DIRECTORY = Path(__file__).parent
# The shipped configs are inside the package in a wheel, and next to it in a source checkout.
CONFIG_DIRECTORY = (
    PACKAGE_DIRECTORY / "configs" if (PACKAGE_DIRECTORY / "configs").is_dir() else PACKAGE_DIRECTORY.parent / "configs"
)
CONFIG_SUFFIXES = (".py", ".json", ".yaml", ".yml")
UPSTREAM_CONFIG_DIRECTORY = Path(mmaction.__file__).parent / ".mim/configs"
# The top-level keys that the runner reads. Any other is a variable, and is already substituted when overrides apply.
RUNNER_KEYS = {*inspect.signature(Runner).parameters, "custom_imports", "runner_type", "model_wrapper_cfg", "sync_bn"}
RUNNER_KEYS |= {"find_unused_parameters", "compile", "activation_checkpointing", "efficient_conv_bn_eval"}
RUNNER_KEYS |= {"ablation"}  # `report` reads it as part of the run's name.
# Strings that some numeric settings also accept.
NUMERIC_KEYWORDS = ("all", "auto", "dynamic")
CFG_OPTIONS_SYNTAX_MESSAGE = "--cfg-options takes words of the form KEY=VALUE."


# Keys that mmengine removes from a component's config before it calls the class.
REGISTRY_KEYS = ("type", "_scope_", "convert_to_iter_based")
KEYWORD_PARAMETER_KINDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def find_config(name: str) -> Path:
    """Resolve `name` as a file path, or else as the path of a shipped config under `configs/`.

    Raises:
        InputError: `name` has none of `CONFIG_SUFFIXES`, or no such file exists.

    Example:
        >>> find_config("cil/tsm_r18_ucf9.py").name
        'tsm_r18_ucf9.py'
    """
    if not name.endswith(CONFIG_SUFFIXES):
        raise InputError(f"Expected a config, such as prepared/classifier.py, in place of {name}.")
    for path in (Path(name), CONFIG_DIRECTORY / name, CONFIG_DIRECTORY.parent / name):
        if path.is_file():
            return path
    directory_name = Path(name).parent.name
    shipped_directories = [directory.name for directory in CONFIG_DIRECTORY.iterdir()]
    # The name does not refer to a shipped config, so they are not listed.
    if directory_name and directory_name not in shipped_directories:
        raise InputError(f"There is no config {name}.")
    shipped_list = "".join(
        f"\n  {path.relative_to(CONFIG_DIRECTORY).as_posix()}" for path in sorted(CONFIG_DIRECTORY.glob("[!_]*/*.py"))
    )
    raise InputError(f"There is no config {name}. These are shipped, in {CONFIG_DIRECTORY}:{shipped_list}")


def read_config(name: str, options: Sequence[str] = ()) -> Config:
    """Find and load a config, and apply overrides as mmaction2's `train.py` does.

    Args:
        name: As for `find_config`.
        options: The `KEY=VALUE` arguments of `--cfg-options`.

    Example:
        >>> read_config("cil/tsm_r18_ucf9.py", ["train_cfg.max_epochs=2"]).train_cfg.max_epochs
        2
    """
    parser = argparse.ArgumentParser(prog="--cfg-options")
    parser.add_argument("options", nargs="*", action=DictAction)
    try:
        overrides = parser.parse_args(options).options
    except ValueError as error:
        raise InputError(CFG_OPTIONS_SYNTAX_MESSAGE) from error
    return apply_overrides(load_config(find_config(name)), overrides)


def load_config(path: StrPath) -> Config:
    """Load a config file, and import its `custom_imports`. An exception in such a module keeps its traceback."""
    _normalize_environment_variables()
    try:
        config = Config.fromfile(str(path), import_custom_modules=False)
    except SyntaxError as error:
        raise InputError(f"{path} or one of its bases cannot be read, at line {error.lineno}: {error.msg}") from error
    except Exception as error:  # A config is user code, which can raise anything.
        raise InputError(f"{path} or one of its bases cannot be read{_format_error_line(error)}: {error}") from error

    custom_imports = config.get("custom_imports") or {}
    module_names = custom_imports.get("imports") or []
    if isinstance(module_names, str):
        module_names = [module_names]
    for name in module_names:
        try:
            importlib.import_module(name)
        except ImportError as error:
            if not custom_imports.get("allow_failed_imports"):
                raise InputError(f"{path} imports {name}: {error}. Is it installed, or on PYTHONPATH?") from error
    return config


def _normalize_environment_variables() -> None:
    """Prepare the `BGDEBIAS_*` variables for mmengine, which substitutes them into a config's source text.

    mmengine rejects an empty value, and a backslash in a Windows path would start an escape sequence.
    """
    for name in ("BGDEBIAS_DATA", "BGDEBIAS_BASE", "BGDEBIAS_VIEW"):
        value = os.environ.pop(name, "")
        if value:
            os.environ[name] = value.replace("\\", "/")


def _format_error_line(error: Exception) -> str:
    """Format the config line that raised `error`, or return "" if the file was never executed."""
    line_numbers = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    return f", at line {line_numbers[0]}" if line_numbers else ""


def patch_base_config_lookup() -> None:
    """Make mmengine resolve base configs with a package prefix, as in `_base_ = ["bgdebias::cil/tcd.py"]`.

    mmengine supports that syntax only for OpenMMLab's projects. Its lookup of `mmaction::` needs `pkg_resources`, which
    setuptools has removed, so that prefix is resolved here too.
    """
    upstream_lookup = Config._get_cfg_path

    def resolve_base_path(base: str, config: str) -> tuple[str, str | None]:
        if base.startswith("bgdebias::"):
            return str(CONFIG_DIRECTORY / base.removeprefix("bgdebias::")), None
        if base.startswith("mmaction::"):
            return str(UPSTREAM_CONFIG_DIRECTORY / base.removeprefix("mmaction::")), "mmaction"
        return upstream_lookup(base, config)

    Config._get_cfg_path = staticmethod(resolve_base_path)


def apply_overrides(config: Config, overrides: Mapping[str, Any]) -> Config:
    """Merge the parsed `--cfg-options` into `config`, validate the settings that no registry builds, and return it."""
    for key, value in overrides.items():
        _check_override(config, key, value)
    try:
        config.merge_from_dict(dict(overrides))
    except (KeyError, TypeError) as error:  # A list index out of range, or a key below a scalar.
        raise InputError(f"--cfg-options does not fit the config: {error}") from error
    if "model" not in config:
        raise InputError("The config has no model. Is it a base, and not a whole config?")

    _check_keywords("randomness", config.get("randomness"), Runner.set_randomness)
    _check_keywords("env_cfg.mp_cfg", (config.get("env_cfg") or {}).get("mp_cfg"), set_multi_processing)
    return config


def _check_override(config: Config, key: str, value: Any) -> None:
    """Reject an override that would have no effect, or that gives a string for a number. mmengine accepts both."""
    top_level_key = key.split(".")[0]
    # A config without a test set has its test pipeline at the top level.
    is_read = top_level_key in RUNNER_KEYS or (top_level_key == "test_pipeline" and not config.get("test_dataloader"))
    if not is_read:
        hint = (
            "BGDEBIAS_DATA sets the data directory."
            if top_level_key == "data_root"
            else "Is it below train_cfg, or mistyped?"
        )
        raise InputError(f"--cfg-options {key} would have no effect: nothing reads {top_level_key}. {hint}")
    is_number = type(_get_nested_value(config, key)) in (int, float)
    if is_number and isinstance(value, str) and value not in NUMERIC_KEYWORDS:
        raise InputError(f"--cfg-options {key} takes a number, got {value!r}.")


def _get_nested_value(config: Config, key: str) -> Any:
    """Return the value at a dotted key, in which a number is a list index, or None if there is none.

    Example:
        >>> _get_nested_value(Config(dict(pipeline=[dict(size=224)])), "pipeline.0.size")
        224
    """
    value: Any = config
    for segment in key.split("."):
        if isinstance(value, list | tuple) and segment.isdecimal() and int(segment) < len(value):
            value = value[int(segment)]
        elif hasattr(value, "get"):
            value = value.get(segment)
        else:
            return None
    return value


def check_dataloader_config(config: Config, name: str) -> None:
    """Reject an unknown key in the dataloader config `name`, which the runner would pass on unchecked.

    Call this only for a loader that will be built: one of mmaction2's own configs has an invalid key in a rarely used
    one.
    """
    _check_keywords(name, config.get(name), DataLoader, extra_keys=["num_batch_per_epoch"])


@contextmanager
def validate_registry_builds() -> Iterator[None]:
    """Temporarily patch `Registry.build`, so that an unknown `type` or argument raises an `InputError`.

    Only the registry that builds a component can resolve its `type`, so the check runs there, after a build has failed.
    If the component's config is valid, the original exception propagates with its traceback.
    """
    upstream_build = Registry.build

    def build_component(registry: Registry, cfg: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return upstream_build(registry, cfg, *args, **kwargs)
        except (KeyError, TypeError):
            if isinstance(cfg, Mapping):  # Otherwise it is a list of components, or the whole config of a runner.
                _check_component_config(registry, cfg, kwargs.get("default_args") or {})
            raise

    Registry.build = build_component
    try:
        yield
    finally:
        Registry.build = upstream_build


def _check_component_config(registry: Registry, settings: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Reject a missing or unregistered `type`, and unknown or missing arguments. `defaults` come from the caller."""
    arguments = {**defaults, **settings}
    if "type" not in arguments:
        raise _make_config_error(f"the {registry.name} {dict(settings)} has no `type`.")

    type_name = arguments["type"]
    with registry.switch_scope_and_registry(arguments.get("_scope_")) as scoped_registry:
        component = scoped_registry.get(type_name) if isinstance(type_name, str) else type_name
    if component is None:
        raise _make_config_error(
            f"{type_name} is not in the {registry.name} registry. "
            "Is it mistyped, or is it your own, and its module has not been imported?"
        )
    if not inspect.isclass(component):
        return

    _check_keywords(component.__name__, settings, component, extra_keys=REGISTRY_KEYS)
    for name, parameter in inspect.signature(component).parameters.items():
        is_required = parameter.kind in KEYWORD_PARAMETER_KINDS and parameter.default is parameter.empty
        if is_required and name not in arguments:
            raise _make_config_error(f"{component.__name__} needs the argument {name!r}.")


def _check_keywords(
    name: str, settings: Mapping[str, Any] | None, target: Callable[..., Any], extra_keys: Sequence[str] = ()
) -> None:
    """Reject a key of `settings` that the function or class `target` does not accept.

    Args:
        name: The config key or component that `settings` belongs to, for the error message.
        extra_keys: Keys that mmengine removes before it calls `target`.
    """
    if settings is not None and not isinstance(settings, Mapping):
        raise _make_config_error(f"{name} must be a dict, and is a {type(settings).__name__}.")
    accepted_keys = _get_accepted_keywords(target).union(extra_keys)
    for key in settings or {}:
        if key not in accepted_keys:
            raise _make_config_error(f"{name} got an unexpected keyword argument {key!r}.")


def _get_accepted_keywords(target: Callable[..., Any]) -> set[str]:
    """Return the keywords of a function or a class, including those of base classes that receive its `**kwargs`."""
    functions = [target]
    if inspect.isclass(target):
        functions = [vars(base)["__init__"] for base in target.__mro__ if "__init__" in vars(base)]
    keywords = set()
    for function in functions:
        parameters = inspect.signature(function).parameters.values()
        keywords |= {parameter.name for parameter in parameters if parameter.kind in KEYWORD_PARAMETER_KINDS}
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
            break
    return keywords


def _make_config_error(reason: str) -> InputError:
    return InputError(f"The config is wrong: {reason}")


def parse_config_text(text: str, strict: bool, keys: Collection[str] | None = None) -> dict[str, Any]:
    """Parse the top-level assignments of a config that mmengine dumped, without executing it.

    Args:
        text: Python source, which may be untrusted.
        strict: If True, accept only literals and `dict(...)` calls, and keep their types. If False, keep any other
            expression as its source text, and convert tuples to lists and keys to strings, as JSON would.
        keys: The names to parse. None parses all.

    Raises:
        SyntaxError: If `text` is not valid Python.
        ValueError: If `strict` is set, and a parsed value contains another expression.

    Example:
        >>> text = "seed = f()\\nmodel = dict(depth=18, strides=(1, 2))"
        >>> parse_config_text(text, strict=True, keys=["model"])
        {'model': {'depth': 18, 'strides': (1, 2)}}
        >>> parse_config_text(text, strict=False)
        {'seed': 'f()', 'model': {'depth': 18, 'strides': [1, 2]}}
    """
    assignments = [statement for statement in ast.parse(text).body if isinstance(statement, ast.Assign)]
    nodes = {ast.unparse(assignment.targets[0]): assignment.value for assignment in assignments}
    return {name: _parse_node(node, strict) for name, node in nodes.items() if keys is None or name in keys}


def _parse_node(node: ast.expr, strict: bool) -> Any:
    if isinstance(node, ast.Call) and ast.unparse(node.func) == "dict":
        has_base = node.args and (strict or isinstance(node.args[0], ast.Dict))
        base = _parse_node(node.args[0], strict) if has_base else {}
        return {**base, **{keyword.arg: _parse_node(keyword.value, strict) for keyword in node.keywords}}
    if isinstance(node, ast.Dict):  # mmengine writes this form if a key is not an identifier.
        pairs = zip(node.keys, node.values, strict=True)
        items = [(_parse_node(key, strict), _parse_node(value, strict)) for key, value in pairs if key is not None]
        return {key if strict else str(key): value for key, value in items}
    if isinstance(node, ast.List | ast.Tuple):
        elements = [_parse_node(element, strict) for element in node.elts]
        return tuple(elements) if strict and isinstance(node, ast.Tuple) else elements
    try:
        return ast.literal_eval(node)
    except ValueError:  # For example, the name of a class.
        if strict:
            raise
        return ast.unparse(node)

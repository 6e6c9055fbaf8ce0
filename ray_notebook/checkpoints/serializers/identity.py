"""Which objects must come back as one object, and for which an equal copy will do."""

import datetime
import decimal
import enum
import pathlib
import re
import sys
import types
from typing import Any

from ray_notebook.checkpoints import libraries
from ray_notebook.checkpoints.serializers import definitions, flat, refusals
from ray_notebook.engine import actors, objects

# Shorter strings are shared by chance as often as on purpose.
LONG_TEXT = 256

_VALUE_TYPES = (
    *(types.ModuleType, types.CodeType, types.BuiltinFunctionType, types.MappingProxyType, range, slice, re.Pattern),
    *(decimal.Decimal, datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo, pathlib.PurePath),
)
_VALUE_PACKAGES = sys.stdlib_module_names | {"dateutil", "numpy", "pandas", "pyarrow", "pytz", "torch"}
_LIBRARY_VALUE_TYPES = {
    *("dtype", "generic", "ufunc", "ExtensionDtype", "DataType", "NAType", "NaTType", "BaseOffset", "device"),
    *("_FIELD_BASE", "_MISSING_TYPE", "_HAS_DEFAULT_FACTORY_CLASS", "_Final", "GenericAlias", "UnionType"),
}


@refusals.or_else(True)
def has_identity(value: Any) -> bool:
    """Say whether it matters that two variables get this same object back, and not two equal ones."""
    return _has_identity(value)


def _has_identity(value: Any) -> bool:
    kind = type(value)
    if flat.is_atom(value):
        return kind in (str, bytes) and len(value) >= LONG_TEXT
    if kind is list and (pandas := sys.modules.get("pandas")):
        # Every frame's pickle holds one of these lists, which would tie all frames together.
        return not any(
            value is getattr(getattr(pandas, name, None), "_metadata", None) for name in ("DataFrame", "Series")
        )
    if issubclass(kind, types.ModuleType):
        return not is_imported_module(value)  # Then it is saved with its contents.
    if definitions.global_generator(value):  # It is stored by name.
        return False
    if kind in (tuple, frozenset):
        return len(value) > 16 or any(map(_has_identity, value))
    if issubclass(kind, type) or kind is types.FunctionType:
        return not definitions.is_importable(value) and getattr(value, "__module__", "") != "builtins"
    if issubclass(kind, enum.Enum):
        return not definitions.is_importable(kind)
    return not (_is_value(value) or objects.is_ref(value) or actors.is_handle(value))


def is_imported_module(value: object) -> bool:
    """Say whether `value` is the module that importing its name gives."""
    if not issubclass(type(value), types.ModuleType):
        return False
    imported = sys.modules.get(object.__getattribute__(value, "__dict__").get("__name__"))
    # A lazy module, such as `transformers`, may have put a second one of its class in its own place.
    return imported is value or type(imported) is type(value) is not types.ModuleType


def _is_value(value: object) -> bool:
    kind = type(value)
    if _is_library_value(kind):
        return True
    if str(kind.__module__).partition(".")[0] not in _VALUE_PACKAGES:
        return refusals.is_cython_function(kind)
    return issubclass(kind, _VALUE_TYPES) or (
        kind.__name__ not in ("void", "record") and any(base.__name__ in _LIBRARY_VALUE_TYPES for base in kind.__mro__)
    )


@refusals.per_class
def _is_library_value(kind: type) -> bool:
    return any(name in support.values for support, name in libraries.supported_bases(kind))

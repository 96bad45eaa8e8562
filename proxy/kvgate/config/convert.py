"""Builds typed settings from written ones, led by the types that the settings classes declare."""

from collections.abc import Iterator

from msgspec import inspect

from kvgate.config.errors import ConfigError, nearest
from kvgate.config.scalars import convert_scalar
from kvgate.config.tree import Entry

_SEQUENCES = (inspect.ListType, inspect.VarTupleType)
_SECTIONS = (inspect.StructType, inspect.DictType)


def leaves(section: inspect.StructType, prefix: str = "") -> Iterator[tuple[str, inspect.Field]]:
    """Every dotted key that holds a value, a list or a table of names."""
    for field in section.fields:
        sections = [kind for kind in _alternatives(field.type) if isinstance(kind, inspect.StructType)]
        if sections:
            yield from leaves(sections[0], f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field


def is_list(kind: inspect.Type) -> bool:
    return any(isinstance(alternative, _SEQUENCES) for alternative in _alternatives(kind))


def is_table(kind: inspect.Type) -> bool:
    return any(isinstance(alternative, inspect.DictType) for alternative in _alternatives(kind))


def convert(entry: Entry, kind: inspect.Type, key: str = "") -> object:
    kinds, value = _alternatives(kind), entry.value
    if value is None and any(isinstance(alternative, inspect.NoneType) for alternative in kinds):
        return None
    for alternative in kinds:
        # A section whose every line is commented out reads as null.
        if isinstance(alternative, inspect.StructType) and isinstance(value, dict | None):
            return _struct(value or {}, alternative, key, entry.place)
        if isinstance(alternative, inspect.StructType) and isinstance(value, str):
            # A section with one required key can be written as its value, as a backend by its URL.
            required = [field.name for field in alternative.fields if field.required]
            if len(required) == 1:
                return _struct({required[0]: entry}, alternative, key, entry.place)
        if isinstance(alternative, inspect.DictType) and isinstance(value, dict | None):
            return {
                convert(Entry(name, item.place), alternative.key_type, key): convert(
                    item, alternative.value_type, f"{key}.{name}"
                )
                for name, item in (value or {}).items()
            }
        if isinstance(alternative, _SEQUENCES):
            items = value if isinstance(value, list) else [] if value is None else [entry]
            built = [convert(item, alternative.item_type, f"{key}[{at}]") for at, item in enumerate(items)]
            return built if isinstance(alternative, inspect.ListType) else tuple(built)
    return _scalar(entry, kinds, key)


def _scalar(entry: Entry, kinds: list[inspect.Type], key: str) -> object:
    expected = []
    for kind in kinds:
        if isinstance(kind, _SECTIONS):
            expected.append("a section of `key: value` lines")
        elif isinstance(kind, inspect.NoneType):
            continue
        elif not isinstance(entry.value, str):
            expected.append("one value")
        else:
            try:
                return convert_scalar(entry.value, kind, key)
            except ValueError as error:
                expected.append(str(error))
    name = f"`{key}`" if key else "the file"
    raise ConfigError(entry.place, f"{name} must be {' or '.join(expected)}, not {_shown(entry, kinds)}")


def _shown(entry: Entry, kinds: list[inspect.Type]) -> str:
    if not isinstance(entry.value, str):
        return "empty" if entry.value is None else "a list" if isinstance(entry.value, list) else "a section"
    # Text where a section or a string belongs may be a misplaced secret.
    if any(isinstance(kind, (*_SECTIONS, inspect.StrType)) for kind in kinds):
        return "the text given"
    return repr(entry.value[:60])


def _struct(entries: dict[str, Entry], kind: inspect.StructType, key: str, place: str) -> object:
    prefix = f"{key}." if key else ""
    fields = {field.name: field for field in kind.fields}
    for name, entry in entries.items():
        if name not in fields:
            problem = f"unknown key `{prefix}{name[:60]}`; did you mean {_meant(name, kind, prefix)}?"
            raise ConfigError(entry.place, problem)
    for name, field in fields.items():
        if field.required and name not in entries:
            raise ConfigError(place, f"`{prefix}{name}` is missing")
    values = {name: convert(entry, fields[name].type, prefix + name) for name, entry in entries.items()}
    try:
        return kind.cls(**values)
    except ValueError as error:  # A section's own check, which names its keys in backquotes.
        blamed = [entry.place for name, entry in entries.items() if f"`{name}`" in str(error)]
        raise ConfigError(
            " and ".join(blamed) or place, f"in `{key}`, {error}" if key else str(error)
        ) from None


def _meant(name: str, section: inspect.StructType, prefix: str) -> str:
    """A key of this section, or of one below it, since a lost indent is as likely as a slip of spelling."""
    deeper = [key for key, _ in leaves(section) if "." in key]
    by_name = {key.rpartition(".")[2]: key for key in reversed(deeper)}
    by_name |= {key: key for key in (*deeper, *(field.name for field in section.fields))}
    meant = by_name[nearest(name, by_name) or ""]
    outer, dot, inner = meant.rpartition(".")
    return f"`{inner}`, indented under `{prefix}{outer}`" if dot else f"`{prefix}{meant}`"


def _alternatives(kind: inspect.Type) -> list[inspect.Type]:
    if isinstance(kind, inspect.Metadata):
        return _alternatives(kind.type)
    if isinstance(kind, inspect.UnionType):
        return [alternative for member in kind.types for alternative in _alternatives(member)]
    return [kind]

"""YAML and mappings to JobSpec. It knows no key: their rules are options in the API's protos."""

import difflib
import itertools
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import yaml
from google.protobuf.descriptor_pb2 import DescriptorProto

from lockstep.v1.job_key_pb2 import job_key
from lockstep.v1.job_spec_pb2 import JobSpec

from ._errors import JobFileError

JobSource: TypeAlias = str | os.PathLike[str] | Mapping[str, object] | JobSpec

_MOST_UNKNOWN_KEYS = 200
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def load_job(job: JobSource, overrides: Mapping[str, object] | None = None) -> JobSpec:
    """A job file, a mapping of the same shape, or a JobSpec, with `overrides` applied.

    These are like --set: {"training.steps": 100}, and None restores a default. Relative paths
    start at the file's folder if they are in a file, and otherwise at the current one.
    """
    spec = JobSpec()
    if isinstance(job, JobSpec):
        spec.CopyFrom(job)
    elif isinstance(job, Mapping):
        _Reader(os.getcwd()).read_job(job, spec)
    else:
        path = os.fspath(job)
        _Reader(os.path.dirname(path), path).read_job(_parse(path), spec)
    reader = _Reader(os.getcwd(), overrides=True)
    changes = []
    for key, value in (overrides or {}).items():
        for name in reversed(key.split(".")):
            value = {name: value}
        changes.append(value)
    reader.check_keys(changes)
    for change in changes:
        reader.read_message(change, "", spec)
    return spec


def _rules(field: Any) -> Any:
    return field.GetOptions().Extensions[job_key]


def _parse(path: str) -> yaml.Node:
    # Nodes keep their lines, and their text: a job named "no" or "1.10" stays so.
    with open(path, "rb") as file:
        try:
            root: yaml.Node | None = yaml.compose(file, Loader=yaml.SafeLoader)
        except yaml.YAMLError as error:
            raise JobFileError(f"{path} is not valid YAML: {error}") from None
    if root is None:
        raise JobFileError(f"{path} is empty.")
    return root


def _unwrap(value: object) -> object:
    """A YAML scalar or sequence as text or a list. Anything else stays as it is."""
    if isinstance(value, yaml.ScalarNode):
        return None if value.tag.endswith(":null") else value.value
    return value.value if isinstance(value, yaml.SequenceNode) else value


def _is_repeated(field: Any) -> bool:
    # Protobuf 7 has only the first, and Protobuf 5 only the second.
    if hasattr(field, "is_repeated"):
        return bool(field.is_repeated)
    return bool(field.label == field.LABEL_REPEATED)


def _whole_number(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        # "1e5" is a count, but "1.000" is a thousand in much of the world.
        if not float(text).is_integer() or text.endswith(".000"):
            raise
        return int(float(text))


def _plain_scalar(text: str) -> object:
    """What unquoted YAML text stands for. Numbers are JSON's, so that 007 stays text."""
    if text.lower() in _TRUTHS:
        return _TRUTHS[text.lower()]
    try:
        number = json.loads(text)
    except ValueError:
        return text
    return number if isinstance(number, int | float) and math.isfinite(number) else text


def _free_value(value: object) -> object:
    """A value under a key of the user's own, as a Struct takes it."""
    if isinstance(value, yaml.MappingNode):
        return {str(_unwrap(key)): _free_value(item) for key, item in value.value}
    if isinstance(value, yaml.SequenceNode):
        return [_free_value(item) for item in value.value]
    if isinstance(value, yaml.ScalarNode) and not value.style and _unwrap(value) is not None:
        return _plain_scalar(value.value)
    return _unwrap(value)


def _entries(value: object) -> list[tuple[object, object]] | None:
    """A mapping's keys and values, or None for anything else."""
    if isinstance(value, yaml.MappingNode):
        return list(value.value)
    return list(value.items()) if isinstance(value, Mapping) else None


def _advise_on_key(descriptor: Any, prefix: str, name: str) -> str:
    declared = DescriptorProto()
    descriptor.CopyToProto(declared)
    if name in declared.reserved_name:
        return "It was removed, so delete it. CHANGELOG.md has the upgrade step."
    (nearest,) = difflib.get_close_matches(name, list(descriptor.fields_by_name), n=1, cutoff=0)
    return f"The nearest is {prefix}{nearest}."


@dataclass
class _Reader:
    folder: str
    file: str = ""
    overrides: bool = False

    def fail(self, where: object, problem: str) -> JobFileError:
        if isinstance(where, yaml.Node):
            return JobFileError(f"{self.file}:{where.start_mark.line + 1}: {problem}")
        return JobFileError(problem)

    def read_job(self, job: object, spec: JobSpec) -> None:
        self.check_keys([job])
        self.read_message(job, "", spec)

    def check_keys(self, jobs: Iterable[object]) -> None:
        """Unknown keys come first, and together: another trainer's file has dozens."""
        found = (line for job in jobs for line in self.unknown_keys(job, "", JobSpec.DESCRIPTOR))
        if lines := list(itertools.islice(found, _MOST_UNKNOWN_KEYS)):
            raise JobFileError("\n".join(lines))

    def unknown_keys(self, value: object, prefix: str, descriptor: Any) -> Iterator[str]:
        for label, item in _entries(value) or []:
            name = str(_unwrap(label))
            if (field := descriptor.fields_by_name.get(name)) is None:
                advice = _advise_on_key(descriptor, prefix, name)
                yield str(self.fail(label, f"{prefix}{name} is not a job key. {advice}"))
            elif field.message_type is not None and field.message_type.name != "Struct":
                items = _unwrap(item)
                for i, entry in enumerate(items if isinstance(items, list | tuple) else [item]):
                    key = f"{prefix}{name}[{i}]" if _is_repeated(field) else prefix + name
                    yield from self.unknown_keys(entry, f"{key}.", field.message_type)

    def read_message(self, value: object, key: str, message: Any) -> None:
        """All of its keys are known."""
        if (entries := _entries(value)) is None:
            if not _rules(first := message.DESCRIPTOR.fields[0]).is_shorthand:
                raise self.fail(value, f"{key or 'A job'} must be a mapping.")
            entries = [(first.name, value)]
        fields = message.DESCRIPTOR.fields_by_name
        prefix = f"{key}." if key else ""
        for label, item in entries if self.overrides else []:
            if label in fields and item:
                for other in _rules(fields[label]).replaces:
                    message.ClearField(other)
        seen = set()
        for label, item in entries:
            name = str(_unwrap(label))
            if name in seen:
                raise self.fail(label, f"{prefix}{name} is given twice. Keep one.")
            seen.add(name)
            self.read_field(item, prefix + name, message, fields[name])

    def read_field(self, item: object, key: str, message: Any, field: Any) -> None:
        value = _unwrap(item)
        if value is None:
            message.ClearField(field.name)
        elif _is_repeated(field):
            message.ClearField(field.name)
            for i, entry in enumerate(value if isinstance(value, list | tuple) else [item]):
                entries = getattr(message, field.name)
                if field.message_type is not None:
                    self.read_message(entry, f"{key}[{i}]", entries.add())
                elif isinstance(_unwrap(entry), str):
                    entries.append(_unwrap(entry))
                else:
                    raise self.fail(entry, f"{key}[{i}] must be text. Put it in quotes.")
        elif field.message_type is not None and field.message_type.name == "Struct":
            self.read_struct(item, key, getattr(message, field.name))
        elif field.message_type is not None:
            getattr(message, field.name).SetInParent()
            self.read_message(item, key, getattr(message, field.name))
        elif isinstance(value, list | tuple | Mapping | yaml.Node):
            raise self.fail(item, f"{key} must be one value, not a list or a mapping.")
        else:
            text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
            self.set_scalar(item, key, text, message, field)

    def read_struct(self, item: object, key: str, struct: Any) -> None:
        entries = _free_value(item)
        if not isinstance(entries, Mapping):
            raise self.fail(item, f"{key} must be a mapping, such as {{enable_thinking: false}}.")
        for name, value in entries.items():
            try:
                struct[name] = value
            except (TypeError, ValueError):
                raise self.fail(item, f"{key}.{name} must be something JSON can hold.") from None
            if value is None:
                del struct[name]

    def set_scalar(self, item: object, key: str, text: str, message: Any, field: Any) -> None:
        value: object
        try:
            if field.enum_type is not None:
                unspecified, *named = field.enum_type.values
                prefix = unspecified.name.removesuffix("UNSPECIFIED")
                choices = {one.name.removeprefix(prefix).lower(): one.number for one in named}
                expected = "one of " + ", ".join(choices)
                value = choices[text.lower()]
            elif field.type == field.TYPE_BOOL:
                expected = "true or false"
                value = _TRUTHS[text.lower()]
            elif field.type == field.TYPE_DOUBLE:
                expected = "a number, such as 0.5 or 3e-4"
                value = float(text)
                if not math.isfinite(value):
                    raise ValueError
            elif field.type == field.TYPE_STRING:
                expected = "UTF-8 text"
                value = self.absolute(_rules(field), text)
            else:
                expected = "a whole number within its range"
                value = _whole_number(text)
            setattr(message, field.name, value)
        except (KeyError, ValueError):
            raise self.fail(item, f"{key} is {text!r}, but must be {expected}.") from None

    def absolute(self, rules: Any, text: str) -> str:
        if not text or not rules.is_path or text in rules.built_in:
            return text
        expanded = os.path.expanduser(text) if text.startswith("~/") else text
        return os.path.abspath(os.path.join(self.folder, expanded))

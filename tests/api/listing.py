"""The listing of all that later versions must keep, and how two listings differ.

A line is `NAME: FORM`, or just `NAME`.
"""

import ast
import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import typer
from google.protobuf import descriptor_pb2

import farhand
import farhand.numpy
import farhand_protos.v1
import farhand_pytest
from farhand._cli import app, survey, tenants
from tests.api import names
from tests.pages import ROOT

PATH = Path(__file__).with_name("public.txt")

HEADER = """\
# What later versions must keep: see "What stays the same" in docs/api.md.
# `make api` writes this file. Lines may be added, and a signature may gain options.
"""

VERSIONS = ("__version__", "__array_api_version__")  # public, but not for `import *`

Field = descriptor_pb2.FieldDescriptorProto


def current():
    sections = [_python(), _numpy(farhand.numpy, "farhand.numpy"), _fixtures()]
    sections += [_commands(), _variables(), _json_keys(), _metrics(), _protocol()]
    return HEADER + "".join("\n" + "\n".join(lines) + "\n" for lines in sections)


def _python():
    yield from (f"farhand.{name}" for name in VERSIONS if hasattr(farhand, name))
    for entry in sorted(names.entries().values(), key=lambda entry: entry.kind == "returned"):
        name = f"returned {entry.name}" if entry.kind == "returned" else f"farhand.{entry.name}"
        yield _line(name, entry)
        for base in entry.bases:
            yield f"{name} is a {base}"
        if entry.fields:
            yield f"{name} unpacks to: {', '.join(entry.fields)}"
        members = [member for member in entry.members if not member.is_inherited]
        for member in sorted(members, key=lambda member: member.name):
            yield _line(f"{name}.{member.name}", member)
            if member.kind == "settable":
                yield f"{name}.{member.name} can be set"


def _numpy(module, prefix):
    """Yields only names, since the signatures are NumPy's."""
    for name in getattr(module, "__all__", ()):
        yield f"{prefix}.{name}"
        if inspect.ismodule(value := getattr(module, name)):
            yield from _numpy(value, f"{prefix}.{name}")


def _fixtures():
    return sorted(f"fixture {name}" for name in vars(farhand_pytest) if name.startswith("farhand_"))


def _line(name, entry):
    return f"{name}: {entry.signature}" if entry.signature else name


def _commands():
    program = typer.main.get_command(app)
    commands = {f"farhand {name}": command for name, command in program.commands.items()}
    for name, command in sorted({"farhand": program, **commands}.items()):
        yield f"command {name}"
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for position, argument in enumerate(arguments, 1):
            yield f"command {name} argument {position}: {_setting(argument)}"
        options = [each for each in command.params if each.param_type_name == "option"]
        flags = {flag: option for option in options for flag in option.opts}
        for flag, option in sorted(flags.items()):
            yield f"command {name} {flag}: {_setting(option)}"


def _setting(parameter):
    if getattr(parameter, "is_flag", False):
        parts = ["switch"]
    else:
        parts = ["required" if parameter.required else "optional"]
        if parameter.multiple or parameter.nargs != 1:
            parts.append("repeats")
        if parameter.default not in (None, (), []):
            parts.append(f"default {getattr(parameter.default, 'value', parameter.default)}")
    if parameter.envvar:
        parts.append(parameter.envvar)
    return ", ".join(parts)


def _variables():
    """Returns the environment variables that belong to no flag."""
    found = {name for text in _sources() for name in re.findall(r'"(FARHAND_\w*[A-Z])"', text)}
    of_flags = set(re.findall(r"FARHAND_\w+", " ".join(_commands())))
    return [f"variable {name}" for name in sorted(found - of_flags)]


def _json_keys():
    for command, path, record in [
        ("status", "tasks", survey.TaskStatus),
        ("status", "tasks.devices", survey.DeviceStatus),
        ("sessions", "sessions", tenants.SessionStatus),
        ("sessions", "names", tenants.NameStatus),
    ]:
        for field in dataclasses.fields(record):
            yield f"key of {command} --json {path}.{field.name}"


def _metrics():
    found = []
    for tree in (ast.parse(text) for text in _sources() if "Figure(" in text):
        for node in ast.walk(tree):
            match node:
                case ast.Call(func=ast.Name(id="Figure"), args=[kind, name, _, _, *labels]):
                    form = ", by ".join(each.value for each in (kind, *labels))
                    found.append(f"metric {name.value}: {form}")
    return sorted(found)


def _sources():
    return (path.read_text() for path in ROOT.glob("*/farhand*/**/*.py"))


def _protocol():
    package = farhand_protos.v1
    for name in sorted(module.name for module in pkgutil.iter_modules(package.__path__)):
        if name.endswith("_pb2"):
            module = importlib.import_module(f"{package.__name__}.{name}")
            file = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
            yield from _services(file)
            yield from _types(file.package, file.message_type, file.enum_type)


def _services(file):
    for service in file.service:
        for rpc in service.method:
            takes = "stream " * rpc.client_streaming + rpc.input_type.lstrip(".")
            gives = "stream " * rpc.server_streaming + rpc.output_type.lstrip(".")
            yield f"rpc {file.package}.{service.name}/{rpc.name}: {takes} -> {gives}"


def _types(scope, messages, enums):
    for enum in enums:
        for value in enum.value:
            yield f"enum {scope}.{enum.name}.{value.name}: {value.number}"
    for message in messages:
        name = f"{scope}.{message.name}"
        yield f"message {name}"
        for field in message.field:
            yield f"field {name}.{field.name}: {_field(message, field)}"
        yield from _types(name, message.nested_type, message.enum_type)


def _field(message, field):
    kind = field.type_name.lstrip(".") or Field.Type.Name(field.type).removeprefix("TYPE_").lower()
    if field.label == Field.LABEL_REPEATED:
        kind = f"repeated {kind}"
    elif field.proto3_optional:
        kind = f"optional {kind}"
    elif field.HasField("oneof_index"):
        kind = f"{kind}, in oneof {message.oneof_decl[field.oneof_index].name}"
    return f"{field.number}, {kind}"


def compare(old_text, new_text):
    """Returns the changes that could break a user's program, and those that only add."""
    old, new = _parse(old_text), _parse(new_text)
    breaking = [f"removed  {name}" for name in old if name not in new]
    additions = [f"added    {name}" for name in new if name not in old]
    for name, form in old.items():
        if new.get(name, form) != form:
            change = f"{name}\n    from {form}\n    to   {new[name]}"
            if _takes_every_old_call(form, new[name]):
                additions.append(f"extended {change}")
            else:
                breaking.append(f"changed  {change}")
    return breaking, additions


def _parse(text):
    lines = [line for line in text.splitlines() if line and not line.startswith("#")]
    return dict(line.partition(": ")[::2] for line in lines)


def _takes_every_old_call(old, new):
    if not (old.startswith("(") and new.startswith("(")):
        return False
    (old_offers, old_needs), (new_offers, new_needs) = _terms(old), _terms(new)
    return old_offers <= new_offers and new_needs <= old_needs


def _terms(signature):
    """Returns what a caller may count on, and the parameters that a call must give."""
    arguments = ast.parse(f"def f{signature}: ...").body[0].args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    # A parameter goes by its place where it has one, since a positional-only name may change.
    places = {each.arg: place for place, each in enumerate(positional)}
    offers, needs = set(), set()
    for parameter, default in zip(
        [*positional, *arguments.kwonlyargs], [*defaults, *arguments.kw_defaults], strict=True
    ):
        ways = {parameter.arg, places.get(parameter.arg, parameter.arg)}
        if parameter in arguments.posonlyargs:
            ways.discard(parameter.arg)
        elif parameter in arguments.args:
            offers.add(("is at", parameter.arg, places[parameter.arg]))
        offers |= ways
        if default is None:
            needs.add(places.get(parameter.arg, parameter.arg))
        else:
            offers |= {(way, ast.unparse(default)) for way in ways}
    if arguments.vararg:
        offers.add(("more from", len(positional)))
    if arguments.kwarg:
        offers.add("**")
    return offers, needs


def explain_breaking(changes):
    return "\n".join(
        [
            "Something public was REMOVED or CHANGED, which would break users' programs:",
            *changes,
            "Put it back. Or, with an upgrade step in CHANGELOG.md: make api ARGS=--allow-breaking",
        ]
    )

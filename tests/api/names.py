"""Finds the public Python names: those in an `__all__`, their members, and what they return."""

import ast
import enum
import functools
import importlib
import inspect
import re
import sys
import textwrap
import typing
from dataclasses import dataclass, replace

import farhand
from farhand._base.exits import AssuredExit

# Users get these from a call and never make one, so their constructors are not public.
NOT_CONSTRUCTED = {
    "Device",
    "ImmediateExecutionDistributedManager",
    "Session",
    "SparseGradient",
    "Tensor",
    "TensorHandle",
    "graphs.Function",
    "graphs.GraphFunction",
}

# Records that the packages share. Their fields are public, and their methods are not.
FIELDS_ONLY = {"Address", "TaskName"}

# Special methods that are no operator or protocol, or that only some versions of Python add.
UNPINNED = re.compile(
    r"__(init|post_init|new|del|repr|replace|set_name|annotate\w*|reduce\w*|getnewargs|\w+attr|\w+state)__"
)


@dataclass(frozen=True)
class Entry:
    """A public name. A class that is only returned, and can't be imported, has its bare name."""

    name: str
    kind: str
    signature: str = ""
    summary: str = ""
    value: object = None
    bases: tuple[str, ...] = ()
    members: tuple["Entry", ...] = ()
    is_inherited: bool = False  # and listed again only because its docstring differs

    @property
    def fields(self):
        """For a named tuple, its fields in order."""
        is_tuple = inspect.isclass(self.value) and issubclass(self.value, tuple)
        return self.value._fields if is_tuple else ()


@functools.cache
def entries():
    exported = dict(_exports(farhand, ""))
    classes = {}
    for name, value in exported.items():
        if inspect.isclass(value):
            classes.setdefault(value, name)

    returned = {}
    pending = list(exported.values())
    while pending:
        for cls in _classes_given_by(pending.pop()):
            if cls not in classes:
                classes[cls] = cls.__name__
                returned[cls.__name__] = cls
                pending.append(cls)

    found = [_entry(name, value, classes) for name, value in exported.items()]
    found += [_class_entry(name, cls, classes, "returned") for name, cls in returned.items()]
    return {entry.name: entry for entry in sorted(found, key=lambda entry: entry.name)}


def _exports(module, prefix):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from _exports(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _entry(name, value, classes):
    if inspect.isclass(value):
        return _class_entry(name, value, classes, "class")
    if callable(value):
        return Entry(name, "function", _signature(value), _summary(value), value)
    return Entry(name, "constant", value=value)


def _class_entry(name, cls, classes, kind):
    is_constructed = (
        kind == "class" and name not in NOT_CONSTRUCTED and not issubclass(cls, Warning)
    )
    signature = _signature(cls) if is_constructed else ""
    bases = tuple(dict.fromkeys(_public_bases(cls, classes)))
    return Entry(
        name, kind, signature, _summary(cls), cls, bases, tuple(_own_members(cls, classes))
    )


def _own_members(cls, classes):
    """Leaves out those that are just as a public base has them."""
    bases = [base for base in reversed(cls.__mro__[1:]) if base in classes]
    inherited = {member.name: member for base in bases for member in _members(base)}
    for member in _members(cls):
        theirs = inherited.get(member.name)
        if theirs is None or theirs.signature != member.signature:
            yield member
        elif member.summary not in ("", theirs.summary):
            yield replace(member, is_inherited=True)


def _public_bases(cls, classes):
    for base in cls.__bases__:
        if base in classes:
            yield classes[base]
        elif _is_ours(base):
            yield from _public_bases(base, classes)
        elif base.__module__.startswith("numpy"):
            yield f"numpy's {base.__name__}"
        elif base.__module__ not in ("abc", "typing") and base is not object:
            yield base.__name__


@functools.cache
def _members(cls):
    if issubclass(cls, enum.Enum):
        return [Entry(member.name, "constant", value=member.value) for member in cls]
    members = {}
    described = {}
    for base in filter(_is_ours, reversed(cls.__mro__)):
        described |= _attribute_summaries(base)
        for name in _attributes(base):
            members.setdefault(name, None)
        if cls.__name__ not in FIELDS_ONLY:
            members |= vars(base)
    # Those that a docstring describes keep its order, since one line may lean on the one before.
    order = dict.fromkeys([*filter(members.__contains__, described), *sorted(members)])
    return [
        _member(cls, name, members[name], described.get(name, ""))
        for name in order
        if not name.startswith("_") or _is_protocol(name, members[name])
    ]


def _member(cls, name, value, description):
    if isinstance(value, property | functools.cached_property):
        kind = "settable" if getattr(value, "fset", None) else "attribute"
        return Entry(name, kind, summary=_summary(value) or description, value=value)
    if not _is_method(value):
        return Entry(name, "attribute", summary=description)
    if name.startswith("_"):
        return Entry(name, "protocol")
    method = getattr(cls, name)
    signature = _signature(method, has_self=inspect.isfunction(value))
    return Entry(name, "method", signature, _summary(method), method)


def _is_method(value):
    return inspect.isfunction(value) or isinstance(value, classmethod | staticmethod | AssuredExit)


def _is_protocol(name, value):
    return re.fullmatch(r"__\w+__", name) and _is_method(value) and not UNPINNED.fullmatch(name)


def _is_ours(cls):
    return cls.__module__.startswith("farhand")


@functools.cache
def _attributes(cls):
    """Returns the annotation, if any, of each field and of each name that is set on `self`."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    attributes = {}
    for node in ast.walk(definition):
        match node:
            case ast.AnnAssign(target=ast.Name(id=name)) if node in definition.body:
                attributes[name] = ast.unparse(node.annotation)
            case ast.AnnAssign(target=ast.Attribute(value=ast.Name(id="self"), attr=name)):
                attributes[name] = ast.unparse(node.annotation)
            case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                attributes.setdefault(name, "")
    return {name: text for name, text in attributes.items() if not name.startswith("_")}


def _classes_given_by(value):
    """Yields our classes that a function returns, or that a class's public members give."""
    if inspect.isclass(value):
        for base in filter(_is_ours, value.__mro__):
            for annotation in _attributes(base).values():
                yield from _classes_named(annotation, base.__module__)
            for container in getattr(base, "__orig_bases__", ()):
                if not _is_ours(container):
                    yield from filter(_is_our_class, typing.get_args(container))
        for member in _members(value):
            yield from _classes_given_by(getattr(member.value, "fget", member.value))
    elif inspect.isroutine(value):
        returns = str(inspect.signature(value).return_annotation)
        yield from _classes_named(returns, value.__module__)


def _classes_named(annotation, module_name):
    module = sys.modules[module_name]
    for name in re.findall(r"\b[A-Z]\w+", annotation):
        # A name that is imported only for type checkers is missing from the module.
        lazy = re.search(rf"^ +from (farhand\S*) import .*\b{name}\b", _source(module), re.M)
        value = getattr(importlib.import_module(lazy[1]) if lazy else module, name, None)
        if _is_our_class(value):
            yield value


_source = functools.cache(inspect.getsource)


def _is_our_class(value):
    return inspect.isclass(value) and _is_ours(value)


class _Shown(str):
    """A default, as it would be typed."""

    __repr__ = str.__str__


def _signature(function, *, has_self=False):
    """Returns the parameters with no annotations, whose text varies with Python's version."""
    parameters = []
    for parameter in list(inspect.signature(function).parameters.values())[has_self:]:
        default = parameter.default
        if isinstance(default, enum.Enum):
            default = _Shown(default.name)
        elif isinstance(default, str):
            default = _Shown(f'"{default}"')
        elif repr(default).startswith("<") and default is not parameter.empty:
            default = _Shown("...")
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return str(inspect.Signature(parameters))


def _summary(value):
    first_paragraph = (inspect.getdoc(value) or "").partition("\n\n")[0]
    is_made_up = inspect.isclass(value) and first_paragraph.startswith(f"{value.__name__}(")
    return "" if is_made_up else " ".join(first_paragraph.split())


def _attribute_summaries(cls):
    _, _, section = inspect.cleandoc(cls.__doc__ or "").partition("Attributes:\n")
    items = re.findall(r"^ {4}(\w+): (.*(?:\n {8}.*)*)", section.partition("\n\n")[0], re.M)
    return {name: " ".join(text.split()) for name, text in items}

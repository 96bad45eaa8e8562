"""Jinja's sandbox, with the same rules but short cuts for what chat templates do with each message.

Jinja works its rules out anew at each attribute and each call, which was most of the time of a render.
"""

from collections.abc import Callable
from types import BuiltinMethodType
from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))
_SAFE_ATTRIBUTES: dict[type, frozenset[str]] = {
    dict: frozenset(("get", "items", "keys", "values")),
    str: frozenset(("startswith", "endswith", "strip", "lstrip", "rstrip", "split", "replace")),
    LoopContext: frozenset(("first", "last", "index", "index0", "length", "previtem", "nextitem")),
}


class _Generator(CodeGenerator):
    """Compiles `message.role` and `message["role"]` to a plain lookup, where the object is a dict."""

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        if node.attr in _DICT_ATTRIBUTES:
            super().visit_Getattr(node, frame)
        else:
            self._write_lookup(node.node, node.attr, "getattr", frame)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        key = node.arg.value if isinstance(node.arg, nodes.Const) else None
        if isinstance(key, str) and key not in _DICT_ATTRIBUTES:
            self._write_lookup(node.node, key, "getitem", frame)
        else:
            super().visit_Getitem(node, frame)

    def _write_lookup(self, holder: nodes.Expr, key: str, otherwise: str, frame: Frame) -> None:
        self.write(f"((obj[{key!r}] if {key!r} in obj else undefined(obj=obj, name={key!r})) if type(obj := ")
        self.visit(holder, frame)
        self.write(f") is dict else environment.{otherwise}(obj, {key!r}))")


class Sandbox(ImmutableSandboxedEnvironment):
    code_generator_class = _Generator

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if attribute in _SAFE_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        if kind is Namespace and attribute[0] != "_" and (value := getattr(obj, attribute, None)) is not None:
            return value
        return super().getattr(obj, attribute)

    def call(
        self,
        context: Context,
        function: Callable[..., Any],
        /,
        *args: Any,
        _loop_vars: object = None,
        _block_vars: object = None,
        **kwargs: Any,
    ) -> Any:
        """Jinja passes the variables of a loop or block for functions that take the context. Ours do not."""
        if type(function) is BuiltinMethodType:
            return function(*args, **kwargs)
        if type(function) is Macro:
            return function(context.eval_ctx, *args, **kwargs)
        return super().call(context, function, *args, **kwargs)

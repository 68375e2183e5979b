"""The environment that transformers gives a template, with a meter on everything that a template can call."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import datetime
from types import BuiltinMethodType
from typing import Any

from jinja2 import TemplateError, Undefined, nodes, pass_context, utils
from jinja2.compiler import CodeGenerator, Frame, operators
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError

from tokcore.chat.meter import ITEM, METER, Meter, cost_of_filter, cost_of_method, cost_of_operator

TAGGED = -1  # A `generation` tag is marked like a loop of one pass, with this number.
END = ...  # In place of an item, when a loop is over.

_NODE = 8  # The work of one node of the syntax tree.
_LONGEST_SUM = 8  # Terms that are added before the meter looks.

_DICT_ATTRIBUTES = frozenset(dir(dict))
# What real templates use most, and Jinja's own checks would allow.
_SAFE_ATTRIBUTES: dict[type, frozenset[str]] = {
    dict: frozenset(("get", "items", "keys", "values")),
    str: frozenset(("strip", "lstrip", "rstrip", "split", "startswith", "endswith")),
    LoopContext: frozenset(("first", "last", "index", "index0", "length", "previtem", "nextitem")),
}
_QUICK_FILTERS = ("length", "count", "default", "d", "first", "last", "items", "attr")
_QUICK_TESTS = ("defined", "undefined", "none", "string", "mapping", "iterable", "sequence", "true", "false")
_WHOLE_TEXT_FILTERS = ("trim", "string", "safe", "lower", "upper", "capitalize", "replace", "tojson")
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()  # noqa: SIM905
_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905


class GenerationTag(Extension):
    """`{% generation %}`, which changes no text. As in transformers, its body is a scope of its own."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_generation"), [], [], body).set_lineno(line)

    def _generation(self, caller: Any) -> str:
        return caller()


def is_generation_tag(node: nodes.Node) -> bool:
    return isinstance(node, nodes.CallBlock) and isinstance(node.call.node, nodes.ExtensionAttribute)


def _work_of(body: Iterable[nodes.Node]) -> int:
    every = [each for node in body for each in (node, *node.find_all(nodes.Node))]
    texts = (getattr(each, "data", None) or getattr(each, "value", None) for each in every)
    return _NODE * (8 + len(every)) + sum(len(text) for text in texts if isinstance(text, str))


class _Compiler(CodeGenerator):
    """Jinja's compiler, made to pay the meter for what a template does and to mark where its loops and tags write.

    Between its texts, the compiled template yields `(loop, item)` as a pass starts and `(loop, END)` at the end.
    Loops are numbered as `find_all` meets them. One that writes into a macro's result or a variable is not marked.
    """

    _loop_tests: Collection[int] = ()
    _terms = 0  # How deep the node that is being compiled lies in a sum.

    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        repeated: list[Any] = list(node.find_all((nodes.For, nodes.Macro, nodes.CallBlock, nodes.Block)))
        loops = [each for each in repeated if isinstance(each, nodes.For)]
        self._numbers = {id(loop): number for number, loop in enumerate(loops)}
        self._owners = {id(each.body): each for each in repeated}
        self._loop_tests = {id(loop.test) for loop in loops if loop.test}
        super().visit_Template(node, frame)

    def write_commons(self) -> None:
        super().write_commons()
        self.writeline(f"meter = context.parent[{METER!r}]")

    def blockvisit(self, body: Iterable[nodes.Node], frame: Frame) -> None:
        if owner := self._owners.get(id(body)):
            self.writeline(f"meter.spend({_work_of(body)})")
            if isinstance(owner, nodes.For) and self._is_marked(owner, frame):
                item = frame.symbols.ref(owner.target.name) if isinstance(owner.target, nodes.Name) else None
                self.writeline(f"yield ({self._numbers[id(owner)]}, {item})")
        super().blockvisit(body, frame)

    def _is_marked(self, node: nodes.Node, frame: Frame) -> bool:
        is_direct = _is_direct(frame) and not getattr(node, "recursive", False)
        return is_direct and node.find((nodes.Output, nodes.CallBlock)) is not None  # type: ignore[arg-type]

    def visit_For(self, node: nodes.For, frame: Frame) -> None:
        super().visit_For(node, frame)
        if self._is_marked(node, frame):
            self.writeline(f"yield ({self._numbers[id(node)]}, ...)")

    def visit_CallBlock(self, node: nodes.CallBlock, frame: Frame) -> None:
        is_marked = is_generation_tag(node) and self._is_marked(node, frame)
        if is_marked:
            self.writeline(f"yield ({TAGGED}, None)")
        super().visit_CallBlock(node, frame)
        if is_marked:
            self.writeline(f"yield ({TAGGED}, ...)")

    def visit(self, node: nodes.Node, *arguments: Any, **named: Any) -> None:
        if id(node) in self._loop_tests:
            self.write(f"meter.spend({_work_of([node])}) and ")
        is_sum = isinstance(node, nodes.Add | nodes.Sub)
        terms, self._terms = self._terms, (self._terms + 1) % _LONGEST_SUM if is_sum else 0
        payment = None if is_sum and terms else _payment_for(node)
        if payment:
            self.write(f"meter.{payment}(")
        super().visit(node, *arguments, **named)
        if payment:
            self.write(")")
        self._terms = 0 if is_sum else terms

    def _weighed(self, node: nodes.Expr, frame: Frame, payment: str = "weigh") -> None:
        is_paid = isinstance(node, nodes.Const) or _payment_for(node)
        self.write("(" if is_paid else f"meter.{payment}(")
        self.visit(node, frame)
        self.write(")")

    def visit_Concat(self, node: nodes.Concat, frame: Frame) -> None:
        self.write("markup_join((" if frame.eval_ctx.autoescape else "str_join((")
        for part in node.nodes:
            self._weighed(part, frame)
            self.write(", ")
        self.write("))")

    def visit_Compare(self, node: nodes.Compare, frame: Frame) -> None:
        """Comparing with a constant is as quick as the constant is short."""
        is_quick = len(node.ops) == 1 and isinstance(node.ops[0].expr, nodes.Const)
        self.write("(")
        if is_quick:
            self.visit(node.expr, frame)
        else:
            self._weighed(node.expr, frame)
        for each in node.ops:
            self.write(f" {operators[each.op]} ")
            self._weighed(each.expr, frame, "search" if each.op in ("in", "notin") else "weigh")
        self.write(")")

    def _output_child_to_const(self, node: nodes.Expr, frame: Frame, finalize: Any) -> str:
        if not isinstance(node, nodes.TemplateData | nodes.Const):
            raise nodes.Impossible  # Otherwise Jinja would work it out while compiling, where there is no meter.
        return super()._output_child_to_const(node, frame, finalize)

    def _output_child_pre(self, node: nodes.Expr, frame: Frame, finalize: Any) -> None:
        if _is_direct(frame) and not (frame.eval_ctx.volatile or frame.eval_ctx.autoescape):
            self.write("meter.write(")  # In place of Jinja's `str(`.
            self.write("(")
        else:
            super()._output_child_pre(node, frame, finalize)
            self.write("(" if _payment_for(node) else "meter.weigh(")

    def _output_child_post(self, node: nodes.Expr, frame: Frame, finalize: Any) -> None:
        self.write(")")
        super()._output_child_post(node, frame, finalize)


def _is_direct(frame: Frame) -> bool:
    """Whether what is written here goes straight into the rendering."""
    return frame.buffer is None and frame.block is None


def _payment_for(node: nodes.Node) -> str | None:
    """The meter's method for what `node` makes. Calls, filters and products are paid for in the sandbox."""
    if isinstance(node, nodes.Getitem):
        return "skim" if isinstance(node.arg, nodes.Slice) else None
    makes = isinstance(node, nodes.Add | nodes.Sub | nodes.Concat | nodes.List | nodes.Dict)
    return "weigh" if makes or (isinstance(node, nodes.Tuple) and node.ctx == "load") else None


class Namespace(utils.Namespace):
    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):  # Python's own code would take it for one of the object's methods.
            raise SecurityError("a namespace cannot hold a name that starts with an underscore")
        self._Namespace__attrs[name] = value

    def __repr__(self) -> str:
        return "<Namespace>"  # Namespaces that hold each other could print without end.


class _Dict:
    """What templates use of `dict`. The class itself would lend them the methods that change one."""

    def __call__(self, *arguments: Any, **named: Any) -> dict[Any, Any]:
        return dict(*arguments, **named)

    def fromkeys(self, keys: Any, value: Any = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


class Sandbox(ImmutableSandboxedEnvironment):
    code_generator_class = _Compiler
    intercepted_binops = frozenset(("*", "**", "%"))

    def __init__(self, today: datetime) -> None:
        extensions = [GenerationTag, "jinja2.ext.loopcontrols"]
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=extensions)
        del self.filters["random"], self.globals["lipsum"]  # They would give other ids on every run.
        self.globals |= {
            "raise_exception": _raise_exception,
            "strftime_now": lambda form: _strftime(today, form),
            "namespace": _namespace,
            "dict": _Dict(),
        }
        self.filters["tojson"] = _tojson
        for name in self.filters.keys() - _QUICK_FILTERS:
            self.filters[name] = _metered(name, self.filters[name], name in _WHOLE_TEXT_FILTERS)
        for name in self.tests.keys() - _QUICK_TESTS:
            self.tests[name] = _metered(name, self.tests[name], takes_whole_text=True)

    def getattr(self, owner: Any, name: str) -> Any:
        kind = type(owner)
        if kind is dict and name not in _DICT_ATTRIBUTES:
            return owner[name] if name in owner else Undefined(obj=owner, name=name)
        if name in _SAFE_ATTRIBUTES.get(kind, ()):
            return getattr(owner, name)
        if kind is Namespace and name in (held := owner._Namespace__attrs):
            return held[name]
        return super().getattr(owner, name)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if wrapped := super().wrap_str_format(value):
            wrapped.__self__ = value.__self__  # type: ignore[attr-defined]  # So that `call` finds the text.
        return wrapped

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%" and type(left) is int:
            return left % right
        meter = context.parent[METER]
        meter.reserve(cost_of_operator(operator, meter.weigh(left), meter.weigh(right)))
        return meter.weigh(self.binop_table[operator](left, right))

    def call(self, context: Context, function: Any, /, *arguments: Any, **named: Any) -> Any:
        meter, owner = context.parent[METER], getattr(function, "__self__", None)
        named.pop("_loop_vars", None)  # Jinja passes these two only for functions that take the context.
        named.pop("_block_vars", None)
        if type(function) is Macro and not (function.catch_varargs or function.catch_kwargs):
            return meter.weigh(function(context.eval_ctx, *arguments, **named))
        if type(owner) is dict and type(function) is BuiltinMethodType and function.__name__ != "fromkeys":
            if arguments:
                meter.weigh(arguments[0])
            elif function.__name__ == "copy":
                meter.weigh(owner)
            return function(*arguments, **named)
        arguments = tuple(_read(meter, each) for each in arguments)
        named = {name: _read(meter, each) for name, each in named.items()}
        if owner is not None:
            meter.reserve(cost_of_method(function.__name__, meter.weigh(owner), [*arguments, *named.values()]))
        if type(function) is BuiltinMethodType:
            return meter.weigh(function(*arguments, **named))
        return meter.weigh(super().call(context, function, *arguments, **named))


def _read(meter: Meter, value: Any) -> Any:
    """Pays for an argument. What a lazy filter gives cannot be weighed until it is a list."""
    is_lazy = type(value) is not str and isinstance(value, Iterator) and not isinstance(value, LoopContext)
    return meter.weigh(list(value) if is_lazy else value)


def _metered(name: str, function: Any, takes_whole_text: bool) -> Callable[..., Any]:
    wants = getattr(getattr(function, "jinja_pass_arg", None), "name", None)
    first = {"context": lambda c: c, "eval_context": lambda c: c.eval_ctx, "environment": lambda c: c.environment}

    @pass_context
    def metered(context: Context, subject: Any, /, *arguments: Any, **named: Any) -> Any:
        meter = context.parent[METER]
        subject = _read(meter, subject)
        if not takes_whole_text and hasattr(subject, "__len__"):
            meter.spend(len(subject) * 4 * ITEM)  # Such a filter loops in Python, even over a text's characters.
        if arguments or named:
            arguments = tuple(_read(meter, each) for each in arguments)
            named = {key: _read(meter, each) for key, each in named.items()}
        meter.reserve(cost_of_filter(name, subject, [*arguments, *named.values()]))
        lead = (first[wants](context),) if wants else ()
        return meter.weigh(function(*lead, subject, *arguments, **named))

    return metered


@pass_context
def _tojson(
    context: Context,
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    if indent is None and separators is None:
        return encoder.encode(value)
    meter = context.parent[METER]
    meter.reserve(1000 * (indent if isinstance(indent, int) and indent > 0 else len(str(indent))))
    return "".join(map(meter.weigh, encoder.iterencode(value)))


def _raise_exception(message: Any) -> None:
    raise TemplateError(str(message))


def _namespace(*arguments: Any, **named: Any) -> Namespace:
    namespace = Namespace()
    for name, value in dict(*arguments, **named).items():
        namespace[name] = value
    return namespace


def _strftime(today: datetime, form: str) -> str:
    """In English and in UTC, whatever the machine's settings."""
    day, month = _DAYS[today.weekday()], _MONTHS[today.month - 1]
    half = "AM" if today.hour < 12 else "PM"
    fixed = {"A": day, "a": day[:3], "B": month, "b": month[:3], "h": month[:3], "p": half, "P": half.lower()}
    fixed |= {"x": "%m/%d/%y", "X": "%H:%M:%S", "r": f"%I:%M:%S {half}", "c": f"{day[:3]} {month[:3]} %e %H:%M:%S %Y"}
    fixed["s"] = str(int((today - datetime(1970, 1, 1)).total_seconds()))
    return today.strftime(re.sub(r"%[-_0^#EO]*+\d*+(.)", lambda field: fixed.get(field[1], field[0]), form))

"""Resource limits that stop a template before it hangs or exhausts memory.

Each rendering has a step budget and a size budget that grow with the input. Every loop iteration,
call and allocated value counts against them.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from functools import wraps
from typing import Any

from jinja2 import Template, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_STEPS = 250_000
MAX_CHARACTERS = 2_000_000  # For the output, and for any single value.
BUDGET_PER_CHARACTER = 20  # Both limits grow by this amount per input character.
# Templates that append to a string in a loop allocate far more than their output size.
_MAX_ALLOCATION_RATIO = 50
_MAX_NUMBER_BITS = 10_000
# Filters and methods whose result can be far larger than their arguments, by a width or a count.
_PADDING_OPERATIONS = {
    "center",
    "ljust",
    "rjust",
    "zfill",
    "expandtabs",
    "batch",
    "slice",
    "to_bytes",
}
_INDENT_OPERATIONS = {"indent", "tojson"}
_EXPANDING_OPERATIONS = {*_PADDING_OPERATIONS, *_INDENT_OPERATIONS, "replace", "join", "format"}
_FORMAT_WIDTH = re.compile(r"[%:][^\s%{}\d]{0,3}(?:\d*\.)?(\d{7,12})")


class TemplateLimitError(Exception):
    """A template exceeded a limit. The message completes "The chat template NAME ..."."""


class _ResourceMeter:
    def __init__(self, data: object) -> None:
        self._data = data
        self._step_count = self._allocated_size = 0
        self._max_steps = MAX_STEPS
        self._max_size = MAX_CHARACTERS

    def record_step(self, output_size: int = 0) -> None:
        self._step_count += 1
        if self._step_count > self._max_steps and not self._extend_limits():
            raise TemplateLimitError(
                f"exceeds the limit of {self._max_steps:,} steps (loop iterations and calls)"
            )
        if output_size:
            self.record_allocation(output_size)

    def record_allocation(self, size: int) -> None:
        self._allocated_size += size
        while (
            size > self._max_size or self._allocated_size > _MAX_ALLOCATION_RATIO * self._max_size
        ):
            if not self._extend_limits():
                raise TemplateLimitError(f"exceeds the size limit of {self._max_size:,} characters")

    def _extend_limits(self) -> bool:
        """Increase the limits by the input's budget, once, and return whether they grew.

        The input is measured lazily because few renderings reach the initial limits.
        """
        budget = BUDGET_PER_CHARACTER * _measure_size(self._data)
        self._data = None
        self._max_steps += budget
        self._max_size += budget
        return budget > 0


_current_meter: ContextVar[_ResourceMeter] = ContextVar("meter")


def _measure_size(value: object) -> int:
    if isinstance(value, dict):
        return _measure_size([*value, *value.values()])
    if isinstance(value, list | tuple):
        return len(value) + sum(map(_measure_size, value))
    return len(value) if isinstance(value, str) else 0


def _track_allocation(value: Any) -> Any:
    if isinstance(value, str | list | tuple):
        _current_meter.get().record_allocation(len(value))
    return value


@pass_context  # Prevents Jinja from constant-folding the call at compile time.
def _track_value(_: Context, value: Any) -> Any:
    return _track_allocation(value)


@pass_context
def _track_iteration(_: Context, items: Iterable[Any], output_size: int) -> Iterator[Any]:
    meter = _current_meter.get()
    for item in items:
        meter.record_step(output_size)
        yield item


def _reserve_allocation(name: str, operand: Any, arguments: list[Any]) -> None:
    """Record an estimate of an expanding operation's maximum result size, before it runs."""
    size = max((value for value in arguments if isinstance(value, int)), default=0)
    texts = [value for value in arguments if isinstance(value, str)]
    if name in _INDENT_OPERATIONS:
        line_count = operand.count("\n") if isinstance(operand, str) else 1
        size = max([size, *map(len, texts)]) * line_count
    elif name == "replace" and isinstance(operand, str) and len(texts) > 1:
        size = operand.count(texts[0]) * len(texts[1])
    elif name == "join":
        # The filter takes the items first, and the method takes the separator first.
        sequences = [v for v in (operand, *arguments) if isinstance(v, str | list | tuple | range)]
        size = len(sequences[0]) * len(sequences[1]) if len(sequences) > 1 else 0
    elif name == "format":
        size = max(map(int, _FORMAT_WIDTH.findall(str(operand))), default=0)
    _current_meter.get().record_allocation(size)


def _wrap_metered_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    operand_index = 1 if hasattr(function, "jinja_pass_arg") else 0

    @wraps(function)
    def call_metered(*args: Any, **kwargs: Any) -> Any:
        # There is no meter at compile time. The error makes Jinja defer the call to render time.
        _reserve_allocation(
            name, args[operand_index], [*args[operand_index + 1 :], *kwargs.values()]
        )
        return function(*args, **kwargs)

    return call_metered


class _MeteredTemplate(Template):
    def render(self, *args: Any, **kwargs: Any) -> str:
        variables = dict(*args, **kwargs)
        token = _current_meter.set(_ResourceMeter(variables))
        try:
            return str(_track_allocation(super().render(variables)))
        finally:
            _current_meter.reset(token)


class MeteredEnvironment(ImmutableSandboxedEnvironment):
    template_class = _MeteredTemplate
    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(finalize=_track_value, **options)
        self.filters |= {**filters, "_value": _track_value, "_items": _track_iteration}
        for name in _EXPANDING_OPERATIONS & self.filters.keys():
            self.filters[name] = _wrap_metered_filter(name, self.filters[name])
        del self.globals["lipsum"]  # `lipsum` generates text of unbounded length.

    def compile_metered(self, tree: nodes.Template) -> Template:
        """Compile a parsed template, with metering on each loop and assignment."""
        for loop in list(tree.find_all(nodes.For)):
            output_size = sum(len(text.data) for text in loop.find_all(nodes.TemplateData))
            loop.iter = _wrap_in_filter(loop.iter, "_items", nodes.Const(output_size))
        for assignment in list(tree.find_all(nodes.Assign)):
            assignment.node = _wrap_in_filter(assignment.node, "_value")
        tree.set_environment(self)
        return self.from_string(tree)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        _current_meter.get().record_step()
        name = getattr(function, "__name__", None)
        if name in _EXPANDING_OPERATIONS:
            operand = getattr(getattr(function, "__wrapped__", function), "__self__", None)
            _reserve_allocation(str(name), operand, [*args, *kwargs.values()])
        for argument in args:
            _track_allocation(argument)
        return _track_allocation(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length()
            if (bits * right if operator == "**" else bits + right.bit_length()) > _MAX_NUMBER_BITS:
                raise TemplateLimitError(f"exceeds the integer limit of {_MAX_NUMBER_BITS:,} bits")
        elif operator == "%":
            _reserve_allocation("format", left, [])
        elif operator == "*":
            repeat_count, sequence = (left, right) if isinstance(left, int) else (right, left)
            if isinstance(repeat_count, int) and isinstance(sequence, str | list | tuple):
                _current_meter.get().record_allocation(max(repeat_count, 0) * len(sequence))
        return super().call_binop(context, operator, left, right)


def _wrap_in_filter(node: nodes.Node, name: str, *arguments: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, name, list(arguments), [], None, None, lineno=node.lineno)

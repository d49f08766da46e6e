"""This module builds a graph from Python calls. The SDK's pipelines and the in-process ones differ in how they run."""

import contextlib
import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, NoReturn, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike

from opserve_core.arrays.specs import Layout
from opserve_core.arrays.targets import Target
from opserve_core.devices import Device
from opserve_core.errors import ArgumentError
from opserve_core.operators import ARITHMETIC_STEPS, OPERATORS, Call, Operator, Operators
from opserve_core.operators.arithmetic import check_has_a_tensor, checked_dtype
from opserve_core.operators.functions import Function, one_or_tuple
from opserve_core.operators.operands import is_number, plain_number

from .steps import Graph, Step

_One = TypeVar("_One")
_Several = TypeVar("_Several")


def _operator(name: str, *, is_reflected: bool = False) -> Callable[["Ref", Any], "Ref"]:
    """Return the method for one of Python's operators, which adds the step with this name."""

    def add_step(ref: "Ref", other: Any) -> "Ref":
        left, right = (other, ref) if is_reflected else (ref, other)
        return ref._pipeline._add_arithmetic(name, {"input": left, "other": right})

    return add_step


def _refused(spelling: str, advice: str) -> Callable[["Ref"], NoReturn]:
    def refuse(ref: "Ref") -> NoReturn:
        raise ref._pipeline._argument_error(f"a pipeline has no step for {spelling}; write {advice}", "input")

    return refuse


class Ref:
    """A `Ref` stands for a tensor of a pipeline. Give it to later steps, or to the pipeline's `run`.

    `+ - * /`, the comparisons, `&` and `|` each add a step. The other side is a `Ref`, an array or a number.
    """

    __array_ufunc__ = None  # NumPy then leaves `array == ref` to the Ref, and does not compare each cell with it.
    __hash__ = object.__hash__

    def __init__(self, name: str, pipeline: "BasePipeline[Any, Any]") -> None:
        self.name, self._pipeline = name, pipeline

    def __repr__(self) -> str:
        return f"Ref({self.name!r})"

    def astype(self, dtype: DTypeLike) -> "Ref":
        """Add a step that converts it. That rounds to the nearest and saturates, and an integer type refuses NaN."""
        with contextlib.suppress(TypeError, ValueError):  # NumPy has more spellings than a request, such as "f4".
            dtype = dtype and np.dtype(dtype).name
        with self._pipeline._refusing("astype"):
            name = checked_dtype(dtype).name
        return self._pipeline._add_arithmetic("astype", {"input": self}, dtype=name)

    __add__, __radd__ = _operator("add"), _operator("add", is_reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", is_reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", is_reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", is_reflected=True)
    __and__, __rand__ = _operator("logical_and"), _operator("logical_and", is_reflected=True)
    __or__, __ror__ = _operator("logical_or"), _operator("logical_or", is_reflected=True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]

    __neg__ = _refused("-x", "0 - x, which saturates as any integer does")
    __invert__ = _refused("~x", "x == False")
    __abs__ = _refused("abs(x)", "steps.where(x < 0, 0 - x, x)")

    def __bool__(self) -> NoReturn:
        advice = "write (a < x) & (x < b) for a < x < b, & and | for and and or, and steps.where for if"
        raise self._pipeline._argument_error(
            f"{self!r} has no values yet, so it is not true or false; {advice}", "input"
        )

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        message = f"{self!r} has no values yet; get them from its pipeline's run(), or give it to one of its steps"
        raise self._pipeline._argument_error(message, "input")


class BasePipeline(Operators[Ref, tuple[Ref, Ref], tuple[Ref, Ref, Ref]], Generic[_One, _Several], ABC):
    """A pipeline has a method for each operator, which adds a step. Nothing is computed until `run`."""

    def __init__(self, device: Device, output_layout: Layout | None, data_format: str | None) -> None:
        self._device, self._output_layout, self._data_format = device, output_layout, data_format
        self._steps: list[Step] = []
        self._arrays: dict[str, Any] = {}  # These are the caller's own objects, so their ids stay unique.
        self._names_by_id: dict[int, str] = {}  # An array that several steps read is one input, and travels once.

    @abstractmethod
    def _check_array(self, value: object, field: str) -> None:
        """Raise an `ArgumentError` unless this kind of pipeline can read the value as an array."""

    @abstractmethod
    def _run_graph(self, graph: Graph, arrays: Mapping[str, Any], targets: Mapping[str, Target]) -> Any:
        """Return the graph's outputs: one, or a tuple of them."""

    def _argument_error(self, message: str, field: str | None) -> ArgumentError:
        """Return the error that this kind of pipeline raises for a mistake."""
        return ArgumentError(message, field)

    def input(self, array: Any) -> Ref:
        """Return the `Ref` of an array, which each `run` reads anew."""
        return Ref(self._names_of("pipeline", {"input": array})["input"], self)

    def where(self, condition: Any, input: Any, other: Any) -> Ref:
        """Add a step that gives `input` where `condition` is true, and `other` elsewhere. Either may be a number."""
        return self._add_arithmetic("where", {"condition": condition, "input": input, "other": other})

    @overload
    def run(self, output: Ref, /, *, out: Any = None) -> _One: ...

    @overload
    def run(self, output: Ref, second: Ref, /, *more: Ref, out: Any = None) -> _Several: ...

    def run(self, *outputs: Ref, out: Any = None) -> Any:
        """Run the steps on what their arrays hold now, and return the chosen results: one, or a tuple of them.

        `out` is an array to write the result into, or a tuple with an array or None for each result.
        """
        graph = self._graph_of(*outputs)
        read = {name for step in graph.steps for name in step.inputs.values()}
        arrays = {name: array for name, array in self._arrays.items() if name in read}
        return self._run_graph(graph, arrays, self._targets(graph, out))

    def _graph_of(self, *outputs: Ref) -> Graph:
        """Return the steps that lead to these results."""
        if not outputs or not all(map(self._is_own_result, outputs)):
            raise self._argument_error("pipeline: outputs must come from a step of this pipeline", "outputs")
        graph = Graph(self._steps, [ref.name for ref in outputs], self._device, self._output_layout)
        return graph.without_unused_steps()

    def _is_own_result(self, value: object) -> bool:
        return isinstance(value, Ref) and value._pipeline is self and value.name not in self._arrays

    def _targets(self, graph: Graph, out: Any) -> dict[str, Target]:
        if out is None:
            return {}
        arrays = out if isinstance(out, tuple) else (out,)
        if len(arrays) != len(graph.outputs):
            raise self._argument_error(f"pipeline: out takes one array for each of {len(graph.outputs)} results", "out")
        if len(set(graph.outputs)) < len(graph.outputs):
            raise self._argument_error("pipeline: with out, ask for each result only once", "out")
        given = zip(graph.outputs, arrays, strict=True)
        return {name: Target("out", array) for name, array in given if array is not None}

    def _add_step(self, operator: Operator, call: Call) -> Any:
        if call.out is not None or call.indices_target() is not None:
            raise self._argument_error(f"{operator.name}: a pipeline's step takes no out= or indices=", "out")
        for option in ("device", "output_layout"):
            if getattr(call, option) is not None:
                message = f"{operator.name}: {option} holds for a whole pipeline; give it to pipeline()"
                raise self._argument_error(message, option)
        # The caller may go on to change a list or a footprint, for the next step.
        options = {
            name: copy.deepcopy(value) if isinstance(value, list | np.ndarray) else value
            for name, value in call.options().items()
        }
        if "data_format" in options and options["data_format"] is None and options.get("axes") is None:
            options["data_format"] = self._data_format
        step = Step(f"step_{len(self._steps)}", operator, self._names_of(operator.name, call.tensors()), options)
        self._steps.append(step)
        return one_or_tuple([Ref(step.result(role), self) for role in call.result_names()])

    def _add_arithmetic(self, name: str, operands: Mapping[str, Any], **options: Any) -> Ref:
        """Add a step of arithmetic. Its numbers are among its options, as a request spells them."""
        with self._refusing(name):
            for role, value in operands.items():
                if not isinstance(value, Ref) and is_number(value):
                    if hasattr(value, "dtype"):  # It may have a mask or a unit, as an array may.
                        self._check_array(value, role)
                    options[role] = plain_number(value, role)
            tensors = {role: value for role, value in operands.items() if role not in options}
            check_has_a_tensor(tensors)
        step = Step(f"step_{len(self._steps)}", ARITHMETIC_STEPS[name], self._names_of(name, tensors), options)
        self._steps.append(step)
        return Ref(step.result("output"), self)

    @contextlib.contextmanager
    def _refusing(self, subject: str) -> Iterator[None]:
        """Raise a mistake as this kind of pipeline does, with its subject at the start of the message."""
        try:
            yield
        except ArgumentError as error:
            raise self._argument_error(f"{subject}: {error}", error.field) from None

    def _names_of(self, subject: str, tensors: Mapping[str, Any]) -> dict[str, str]:
        """Return the name of the tensor in each role. Arrays become inputs, unless one of the tensors is refused."""
        with self._refusing(subject):
            for role, value in tensors.items():
                if not isinstance(value, Ref):
                    self._check_array(value, role)
                elif value._pipeline is not self:
                    raise ArgumentError(f"{role} must come from a step of this pipeline", role)
        return {role: self._name_of(value, role) for role, value in tensors.items()}

    def _name_of(self, value: Any, role: str) -> str:
        if isinstance(value, Ref):
            return value.name
        name = self._names_by_id.setdefault(id(value), f"{role}_{len(self._arrays)}")
        self._arrays[name] = value
        return name


def _method(operator: Operator) -> property:
    return property(lambda pipeline: Function(operator, pipeline._add_step), doc=operator.definition.__doc__)


# `Operators` gives these methods their types, but its constructor is not called. Making them for each pipeline would
# take longer than a small job does. They would also refer back to it, and keep its arrays until a garbage collection.
for _each in OPERATORS.values():
    setattr(BasePipeline, _each.function_name, _method(_each))

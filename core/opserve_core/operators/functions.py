"""Operators as Python functions, whose signatures are their definitions' own.

A function only describes its call. What becomes of that (run, sent, awaited, asked for its shapes, added to a pipeline)
is up to the `submit` that it was given, and the type parameters say what comes back.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, Protocol, TypeAlias, TypeVar, cast, get_origin, overload

from .call import Call, Operator

RANKS = (1, 2, 3)

Arguments = ParamSpec("Arguments")
WithoutIndices = ParamSpec("WithoutIndices")
WithIndices = ParamSpec("WithIndices")
Result = TypeVar("Result")
One = TypeVar("One", covariant=True)  # the result of a call with one output
Two = TypeVar("Two", covariant=True)
Three = TypeVar("Three", covariant=True)
_Function = TypeVar("_Function")

Submit: TypeAlias = Callable[[Operator, Call], Any]
AtEachRank: TypeAlias = tuple[_Function, _Function, _Function]


def as_tuple(results: Any) -> tuple[Any, ...]:
    """What a function gave, which is a tuple only if it has several results."""
    return results if isinstance(results, tuple) else (results,)


def definition_of(constructor: Callable[..., Call]) -> type[Call]:
    """The class behind a name like `MaxPool[bool]`."""
    return cast(type[Call], get_origin(constructor) or constructor)


@functools.cache
def _signature(definition: type[Call]) -> inspect.Signature:
    return inspect.signature(definition).replace(return_annotation=inspect.Signature.empty)


class Function(Generic[Arguments, Result]):
    def __init__(self, operator: Operator, submit: Submit) -> None:
        self._operator, self._submit = operator, submit
        self._describe: Callable[..., Call] = operator.definition
        self.__doc__ = operator.definition.__doc__

    @property
    def __name__(self) -> str:
        return self._operator.function_name

    @property
    def __signature__(self) -> inspect.Signature:
        return _signature(self._operator.definition)

    def __repr__(self) -> str:
        return f"<operator {self.__name__}>"

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        result: Result = self._submit(self._operator, self._describe(*args, **kwargs))
        return result


class FunctionWithIndices(Protocol[WithoutIndices, WithIndices, Arguments, One, Two]):
    """How a type checker sees a `Function` that takes `return_indices`."""

    @overload
    def __call__(self, *args: WithoutIndices.args, **kwargs: WithoutIndices.kwargs) -> One: ...

    @overload
    def __call__(self, *args: WithIndices.args, **kwargs: WithIndices.kwargs) -> Two: ...

    @overload
    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> One | Two: ...


class FunctionMaker(Generic[One, Two, Three]):
    """Its methods all do the same. They differ in what they tell a type checker of the results."""

    def __init__(self, submit: Submit) -> None:
        self._submit = submit

    def _at_each_rank(self, constructor: Callable[..., Call]) -> Any:
        return tuple(Function(Operator(definition_of(constructor), rank), self._submit) for rank in RANKS)

    def one_result(self, definition: Callable[Arguments, Call]) -> AtEachRank[Function[Arguments, One]]:
        return self._at_each_rank(definition)  # type: ignore[no-any-return]

    def three_results(self, definition: Callable[Arguments, Call]) -> AtEachRank[Function[Arguments, Three]]:
        return self._at_each_rank(definition)  # type: ignore[no-any-return]

    def optional_indices(
        self,
        without: Callable[WithoutIndices, Call],
        with_them: Callable[WithIndices, Call],
        either: Callable[Arguments, Call],
    ) -> AtEachRank[FunctionWithIndices[WithoutIndices, WithIndices, Arguments, One, Two]]:
        return self._at_each_rank(either)  # type: ignore[no-any-return]

"""This module turns operators into Python functions, whose signatures are those of their definitions.

A function only describes its call. What becomes of that (run, sent, awaited, asked for its shapes, added to a pipeline)
is up to the `submit` that it was given, and the type parameters say what comes back.
"""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, Generic, Literal, ParamSpec, Protocol, TypeAlias, TypeVar, cast, get_origin, overload

from .call import Call, Operator

RANKS = (1, 2, 3)

Arguments = ParamSpec("Arguments")
WithoutIndices = ParamSpec("WithoutIndices")
WithIndices = ParamSpec("WithIndices")
Result = TypeVar("Result")
One = TypeVar("One", covariant=True)  # This is what a call with one output returns.
Two = TypeVar("Two", covariant=True)
Three = TypeVar("Three", covariant=True)
_Function = TypeVar("_Function")

# These are the values of `return_indices` by which a type checker tells one result from two.
No: TypeAlias = Literal[False]
Yes: TypeAlias = Literal[True]

Submit: TypeAlias = Callable[[Operator, Call], Any]
AtEachRank: TypeAlias = tuple[_Function, _Function, _Function]


def as_tuple(results: Any) -> tuple[Any, ...]:
    """Return what a function gave as a tuple, which it already is only if the function has several results."""
    return results if isinstance(results, tuple) else (results,)


def one_or_tuple(results: Sequence[Any]) -> Any:
    """Return results as a function gives them: alone, or in a tuple if there are several."""
    return results[0] if len(results) == 1 else tuple(results)


def definition_of(constructor: Callable[..., Call]) -> type[Call]:
    """Return the class behind a name like `MaxPool[bool]`."""
    return cast(type[Call], get_origin(constructor) or constructor)


@functools.cache
def _signature(definition: type[Call]) -> inspect.Signature:
    return inspect.signature(definition).replace(return_annotation=inspect.Signature.empty)


class Function(Generic[Arguments, Result]):
    """A function is one operator at one rank. It describes each of its calls, and gives that to `submit`."""

    def __init__(self, operator: Operator, submit: Submit) -> None:
        self._operator, self._submit = operator, submit
        self._definition: Callable[..., Call] = operator.definition
        self.__doc__ = operator.definition.__doc__

    @property
    def __name__(self) -> str:
        return self._operator.function_name

    @property
    def __signature__(self) -> inspect.Signature:
        return _signature(self._operator.definition)

    def __repr__(self) -> str:
        return f"<operator {self.__name__}>"

    def _describe(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        try:
            return self._definition(*args, **kwargs)
        except TypeError as error:  # Python's message names the definition's constructor, which no caller knows.
            raise TypeError(re.sub(r"^\S+\.__init__", self.__name__, str(error))) from None

    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        result: Result = self._submit(self._operator, self._describe(args, kwargs))
        return result


class FunctionWithIndices(Protocol[WithoutIndices, WithIndices, Arguments, One, Two]):
    """This is how a type checker sees a `Function` that takes `return_indices`."""

    @overload
    def __call__(self, *args: WithoutIndices.args, **kwargs: WithoutIndices.kwargs) -> One: ...

    @overload
    def __call__(self, *args: WithIndices.args, **kwargs: WithIndices.kwargs) -> Two: ...

    @overload
    def __call__(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> One | Two: ...


class FunctionMaker(Generic[One, Two, Three]):
    """This makes an operator's functions. Its methods differ only in what they tell a type checker of the results."""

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

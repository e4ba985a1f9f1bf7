"""A user's formula over a sweep's parameters. Its syntax tree is interpreted, never executed."""

import ast
import functools
import itertools
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError, format_value, suggest_choice

MAX_LENGTH = 500
MAX_DEPTH = 30

_FUNCTIONS: dict[str, Any] = {"sqrt": np.sqrt, "log": np.log, "min": np.minimum, "max": np.maximum}
_ARITHMETIC: dict[type, Any] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
}
_COMPARISONS: dict[type, Any] = {
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
}
_ALIASES = {"τ": "tau", "σ": "noise"}


class Expression(NamedTuple):
    argument_name: str
    """The argument that supplied the text, for error messages."""
    tree: ast.expr

    @classmethod
    def from_text(
        cls, argument_name: str, text: Any, *, is_condition: bool = False
    ) -> "Expression":
        example = '"d > 6"' if is_condition else '"tau*d*sqrt(N)"'
        if not isinstance(text, str) or not text.strip():
            raise InputError(
                f"{argument_name} = {format_value(text)} must be a non-empty string, such as "
                f"{example}."
            )
        if len(text) > MAX_LENGTH:
            raise InputError(
                f"{argument_name} has {len(text):,} characters. Use {MAX_LENGTH} or fewer."
            )
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(" ".join(text.split()), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            reason = getattr(error, "msg", error)
            raise InputError(
                f"{argument_name} = {format_value(text)} cannot be read ({reason}). "
                f"Write it as in Python, with each * and with ==, such as {example}."
            ) from None
        if _compute_depth(tree) > MAX_DEPTH:
            raise InputError(f"{argument_name} is nested over {MAX_DEPTH} deep. Simplify it.")
        evaluate = _evaluate_condition if is_condition else _evaluate_arithmetic
        try:
            with np.errstate(all="ignore"):
                evaluate(tree, defaultdict(float))  # Validates every node, and resolves aliases.
        except InputError as error:
            raise InputError(f"{argument_name} = {format_value(text)} {error}") from None
        return cls(argument_name, tree)

    @property
    def names(self) -> list[str]:
        """The parameters that the expression uses, from left to right, without duplicates."""
        nodes = list(ast.walk(self.tree))
        functions = {node.func for node in nodes if isinstance(node, ast.Call)}
        variables = [node for node in nodes if isinstance(node, ast.Name) and node not in functions]
        variables.sort(key=lambda node: node.col_offset)
        return list(dict.fromkeys(node.id for node in variables))

    @property
    def terms(self) -> list["Expression"]:
        """The terms of the outermost sum. A subtracted term is negated."""
        return [self._replace(tree=term) for term in _iter_terms(self.tree)]

    def check_names(self, valid_names: Collection[str]) -> None:
        for name in self.names:
            if name not in valid_names:
                raise InputError(
                    f'{self.argument_name} uses "{name}", which is not a numeric key of the '
                    f"environment or the policy. {suggest_choice(name, valid_names)}"
                )

    def __call__(self, parameters: Mapping[str, Any]) -> Any:
        """Evaluate the expression on numbers or arrays. An undefined result is NaN."""
        self.check_names(parameters)
        is_condition = isinstance(self.tree, ast.Compare | ast.BoolOp)
        evaluate = _evaluate_condition if is_condition else _evaluate_arithmetic
        with np.errstate(all="ignore"):
            return evaluate(self.tree, parameters)

    def __str__(self) -> str:
        return ast.unparse(self.tree)


def _compute_depth(tree: ast.AST) -> int:
    """Return the number of expression levels below the root, without recursion."""
    level = [tree]
    depth = 0
    while True:
        children = [child for node in level for child in ast.iter_child_nodes(node)]
        level = [child for child in children if isinstance(child, ast.expr)]
        if not level:
            return depth
        depth += 1


def _evaluate_condition(node: ast.expr, parameters: Mapping[str, Any]) -> Any:
    match node:
        case ast.BoolOp(op, operands):
            combine = np.logical_and if isinstance(op, ast.And) else np.logical_or
            masks = (_evaluate_condition(operand, parameters) for operand in operands)
            return functools.reduce(combine, masks)
        case ast.Compare(left, ops, comparators) if all(type(op) in _COMPARISONS for op in ops):
            values = (_evaluate_arithmetic(operand, parameters) for operand in (left, *comparators))
            pairs = itertools.pairwise(values)
            masks = (_COMPARISONS[type(op)](*pair) for op, pair in zip(ops, pairs, strict=True))
            return functools.reduce(np.logical_and, masks)
    raise InputError(
        f"contains {ast.unparse(node)}, which is not a comparison. Use < <= > >= == or !=, "
        'joined by "and" and "or".'
    )


def _evaluate_arithmetic(node: ast.expr, parameters: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(int() | float() as value) if type(value) is not bool and value < 1e300:
            return float(value)
        case ast.Name():
            node.id = _ALIASES.get(node.id, node.id)
            return 1.0 * parameters[node.id]
        case ast.UnaryOp(ast.USub() | ast.UAdd() as op, operand):
            sign = -1 if isinstance(op, ast.USub) else 1
            return _evaluate_arithmetic(operand, parameters) * sign
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            left_value = _evaluate_arithmetic(left, parameters)
            right_value = _evaluate_arithmetic(right, parameters)
            return _ARITHMETIC[type(op)](left_value, right_value)
        case ast.BinOp(op=ast.BitXor()):
            raise InputError("contains ^. Write a power with **.")
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
            is_variadic = name in ("min", "max")
            has_valid_arity = len(arguments) >= 2 if is_variadic else len(arguments) == 1
            if not has_valid_arity:
                expected = "two arguments or more" if is_variadic else "one argument"
                raise InputError(f"contains {ast.unparse(node)}. Give {name} {expected}.")
            function = _FUNCTIONS[name]
            values = [_evaluate_arithmetic(argument, parameters) for argument in arguments]
            return functools.reduce(function, values) if is_variadic else function(*values)
    raise InputError(
        f"contains {ast.unparse(node)}, which is not allowed. Use numbers, keys, + - * / **, "
        f"and the functions {', '.join(_FUNCTIONS)}."
    )


def _iter_terms(node: ast.expr) -> Iterator[ast.expr]:
    match node:
        case ast.BinOp(left, ast.Add(), right):
            yield from _iter_terms(left)
            yield from _iter_terms(right)
        case ast.BinOp(left, ast.Sub(), right):
            yield from _iter_terms(left)
            yield ast.UnaryOp(ast.USub(), right)
        case _:
            yield node

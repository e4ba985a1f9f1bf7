"""Format a formula's syntax tree as Unicode text, or as LaTeX that matplotlib also accepts."""

import ast
import re
from typing import Any, NamedTuple

SYMBOLS = {"tau": "τ"}
"""The symbols that replace parameter names in tables and titles."""


class _GreekLetter(NamedTuple):
    text: str
    latex_command: str


_GREEK_LETTERS = {
    "tau": _GreekLetter("τ", "tau"),
    "noise": _GreekLetter("σ", "sigma"),
    "lam": _GreekLetter("λ", "lambda"),
    "beta": _GreekLetter("β", "beta"),
    "gamma": _GreekLetter("γ", "gamma"),
    "delta": _GreekLetter("δ", "delta"),
    "kappa": _GreekLetter("κ", "kappa"),
}

# Precedence levels, from lowest to highest.
_SUM, _PRODUCT, _POWER, _ATOM = range(4)


def _get_precedence(node: Any) -> int:
    if isinstance(node, ast.BinOp):
        return {ast.Add: _SUM, ast.Sub: _SUM, ast.Pow: _POWER}.get(type(node.op), _PRODUCT)
    return _SUM if isinstance(node, ast.UnaryOp) else _ATOM


def to_text(node: Any, min_precedence: int = _SUM) -> str:
    """Return `node` as Unicode text, in parentheses if it is below `min_precedence`."""
    if _get_precedence(node) < min_precedence:
        return f"({to_text(node)})"
    match node:
        case ast.Name(name):
            return _GREEK_LETTERS[name].text if name in _GREEK_LETTERS else name
        case ast.UnaryOp(op, operand):
            sign = "+" if isinstance(op, ast.UAdd) else "−"
            return sign + to_text(operand, _PRODUCT)
        case ast.BinOp(left, ast.Add() | ast.Sub() as op, right):
            sign = "+" if isinstance(op, ast.Add) else "−"
            return f"{to_text(left)} {sign} {to_text(right, _PRODUCT)}"
        case ast.BinOp(left, ast.Mult(), right):
            separator = "" if _is_letter_product(left) and _can_juxtapose(right) else "·"
            return _format_left_factor(left) + separator + to_text(right, _POWER)
        case ast.BinOp(left, ast.Div(), right):
            numerator = _format_left_factor(left)
            # A trailing root or exponent would appear to include the divisor.
            if re.search(r"[√^][\w.]+$", numerator):
                numerator = f"({numerator})"
            return f"{numerator}/{to_text(right, _POWER)}"
        case ast.BinOp(left, ast.Pow(), right):
            base = f"({to_text(left)})" if isinstance(left, ast.Call) else to_text(left, _ATOM)
            exponent = to_text(right, _ATOM)
            return base + {"2": "²", "3": "³"}.get(exponent, f"^{exponent}")
        case ast.Call(ast.Name("sqrt"), [radicand]):
            text = to_text(radicand)
            return f"√{text}" if len(text) == 1 else f"√({text})"
        case ast.Call(ast.Name(name), arguments):
            return f"{name}({', '.join(map(to_text, arguments))})"
    return f"{node.value:.10g}"


def _format_left_factor(node: Any) -> str:
    """Format the left operand of * or /. A quotient there needs parentheses: (τ/d)·√N."""
    is_quotient = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div)
    return to_text(node, _POWER if is_quotient else _PRODUCT)


def _is_letter_product(node: Any) -> bool:
    """Return whether `node` is a product of one-letter names, or of their squares or cubes."""
    match node:
        case ast.BinOp(left, ast.Mult(), right):
            return _is_letter_product(left) and _is_letter_product(right)
        case ast.BinOp(ast.Name() as base, ast.Pow(), ast.Constant(2 | 3)):
            return _is_letter_product(base)
    return isinstance(node, ast.Name) and len(to_text(node)) == 1


def _can_juxtapose(node: Any) -> bool:
    """Return whether `node` can follow a letter without a multiplication sign."""
    return _is_letter_product(node) or to_text(node, _POWER).startswith(("√", "("))


def to_latex(node: Any, min_precedence: int = _SUM) -> str:
    """Return `node` as LaTeX, in parentheses if it is below `min_precedence`."""
    if _get_precedence(node) < min_precedence:
        return rf"\left({to_latex(node)}\right)"
    match node:
        case ast.Name(name):
            return format_latex_name(name)
        case ast.UnaryOp(op, operand):
            sign = "+" if isinstance(op, ast.UAdd) else "-"
            return sign + to_latex(operand, _PRODUCT)
        case ast.BinOp(left, ast.Add() | ast.Sub() as op, right):
            sign = "+" if isinstance(op, ast.Add) else "-"
            return f"{to_latex(left)} {sign} {to_latex(right, _PRODUCT)}"
        case ast.BinOp(left, ast.Mult(), right):
            right_factor = to_latex(right, _PRODUCT)
            starts_with_digit = re.match(r"(\\frac|\{)*\d", right_factor)
            separator = r"\cdot " if starts_with_digit else r"\,"
            return to_latex(left, _PRODUCT) + separator + right_factor
        case ast.BinOp(left, ast.Div(), right):
            return rf"\frac{{{to_latex(left)}}}{{{to_latex(right)}}}"
        case ast.BinOp(left, ast.Pow(), right):
            base = to_latex(left)
            if not (isinstance(left, ast.Name) or base.replace(".", "").isdigit()):
                base = rf"\left({base}\right)"
            return f"{{{base}}}^{{{to_latex(right)}}}"
        case ast.Call(ast.Name("sqrt"), [radicand]):
            return rf"\sqrt{{{to_latex(radicand)}}}"
        case ast.Call(ast.Name(name), arguments):
            return rf"\{name}\left({', '.join(map(to_latex, arguments))}\right)"
    return format_latex_number(f"{node.value:.10g}")


def format_latex_name(name: str) -> str:
    if name in _GREEK_LETTERS:
        return f"{{\\{_GREEK_LETTERS[name].latex_command}}}"
    name = re.sub(r"[^\w]", "?", name, flags=re.ASCII).replace("_", r"\_")
    return name if len(name) == 1 else rf"\mathrm{{{name}}}"


def format_latex_number(text: str) -> str:
    mantissa, _, exponent = text.partition("e")
    return rf"{mantissa}\cdot 10^{{{int(exponent)}}}" if exponent else mantissa

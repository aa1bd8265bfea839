"""Arithmetic by walking a syntax tree. All is in floats, so no step can take long."""

import ast
import math
import operator
import warnings
from collections.abc import Callable
from typing import Any

from earthadapt.agents.gym.site import ToolError

LONGEST_EXPRESSION = 500
CONSTANTS = {"pi": math.pi, "e": math.e}
OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
FUNCTIONS: dict[str, Callable[..., float]] = {
    **{n: getattr(math, n) for n in ("sqrt", "sin", "cos", "tan", "atan", "atan2", "log", "exp")},
    "abs": abs,
    "round": lambda value, digits=0: round(value, int(digits)),
    "min": lambda *values: min(values),
    "max": lambda *values: max(values),
    "sum": lambda *values: math.fsum(values),
}


def calculated(expression: str) -> float:
    if len(expression) > LONGEST_EXPRESSION:
        raise ToolError(f"an expression has at most {LONGEST_EXPRESSION} characters.")
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(expression.strip().replace("^", "**"), mode="eval")
        if math.isfinite(value := _value(tree.body)):
            return value
        raise OverflowError
    except ZeroDivisionError:
        raise ToolError("division by zero.") from None
    except OverflowError:
        raise ToolError("the result is too large.") from None
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise ToolError(
            f"that has no value. Use numbers, + - * / // % ^, and {', '.join(FUNCTIONS)}."
        ) from None


def _value(node: Any) -> float:
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            return float(number)
        case ast.Name(id=name) if name in CONSTANTS:
            return CONSTANTS[name]
        case ast.UnaryOp(op=sign) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](_value(node.operand))
        case ast.BinOp(op=sign) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](_value(node.left), _value(node.right))
        case ast.Call(func=ast.Name(id=name), keywords=[]) if name in FUNCTIONS:
            listed = (a.elts if isinstance(a, ast.List | ast.Tuple) else [a] for a in node.args)
            return FUNCTIONS[name](*(_value(each) for items in listed for each in items))
    raise ValueError("not arithmetic")

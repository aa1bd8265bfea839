"""The descriptions of settings: the docstring under each field, and that of its class.

pydantic's `use_attribute_docstrings` would read the source on every import, and so in every job.
"""

import ast
import inspect
from functools import cache
from itertools import pairwise

from earthadapt.runtime.settings import Settings
from reference.markdown import one_line


def summary(model: type[Settings]) -> str:
    """Return the first paragraph of the class's docstring. Further ones are for developers."""
    return one_line((model.__doc__ or "").partition("\n\n")[0])


def descriptions(model: type[Settings]) -> dict[str, str]:
    """Return each field's docstring. A field that is declared again without one inherits it."""
    docstrings: dict[str, str] = {}
    for base in reversed(model.__mro__):
        if issubclass(base, Settings):
            docstrings |= _own_docstrings(base)
    return docstrings


@cache
def _own_docstrings(model: type[Settings]) -> dict[str, str]:
    (definition,) = ast.parse(inspect.getsource(model)).body
    assert isinstance(definition, ast.ClassDef)
    docstrings = {}
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                docstrings[name] = one_line(text)
    return docstrings

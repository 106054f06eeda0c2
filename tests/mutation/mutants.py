"""Every small way to break the functions of a source file, found from its syntax tree."""

import ast
import copy
from dataclasses import dataclass
from types import CodeType

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_BOUNDARIES = {ast.Lt: ast.LtE, ast.LtE: ast.Lt, ast.Gt: ast.GtE, ast.GtE: ast.Gt}
_OPPOSITES = {
    **{ast.Eq: ast.NotEq, ast.NotEq: ast.Eq, ast.Is: ast.IsNot, ast.IsNot: ast.Is},
    **{ast.In: ast.NotIn, ast.NotIn: ast.In},
}
_EXTREMES = {"min": "max", "max": "min", "any": "all", "all": "any"}


@dataclass(eq=False)
class Mutant:
    path: str
    function: str  # Its qualified name.
    kind: str
    node: ast.AST
    replacement: ast.AST
    definition: ast.AST  # Of the function.
    module: ast.Module

    @property
    def name(self):
        """It has no line number, so that it survives edits elsewhere."""
        return f"{self.function}: {self.kind} `{_brief(self.node)}`"

    def compile(self):
        """The code of the broken function."""
        saved = self.node.__class__, vars(self.node)
        replacement = ast.fix_missing_locations(ast.copy_location(self.replacement, self.node))
        self.node.__class__, self.node.__dict__ = type(replacement), vars(replacement)
        try:
            module = compile(self.module, self.path, "exec", dont_inherit=True)
        finally:
            self.node.__class__, self.node.__dict__ = saved
        return [code for code in _nested(module) if code.co_qualname == self.function][-1]


def mutants(path):
    module = ast.parse(path.read_text())
    for name, function in _functions(module, ""):
        nodes = [node for statement in function.body for node in ast.walk(statement)]
        tests = {id(test) for node in nodes for test in _tests(node)}
        for node in nodes:
            for kind, target, replacement in _changes(node, id(node) in tests):
                yield Mutant(str(path), name, kind, target, replacement, function, module)


def _functions(scope, prefix):
    for node in scope.body:
        if isinstance(node, ast.ClassDef):
            yield from _functions(node, f"{prefix}{node.name}.")
        elif isinstance(node, _FUNCTIONS):
            yield prefix + node.name, node


def _tests(node):
    if isinstance(node, ast.If | ast.IfExp | ast.While) and not isinstance(node.test, ast.Constant):
        return [node.test]
    return node.ifs if isinstance(node, ast.comprehension) else []


def _changes(node, is_test):
    """The kind of each change, the node that it replaces, and what with."""
    if is_test:
        yield "negate", node, ast.UnaryOp(ast.Not(), copy.copy(node))
    if isinstance(node, ast.BoolOp):
        other = ast.Or() if isinstance(node.op, ast.And) else ast.And()
        yield "swap and/or in", node, ast.BoolOp(other, node.values)
    elif isinstance(node, ast.Compare):
        swaps = _BOUNDARIES if is_test else _BOUNDARIES | _OPPOSITES
        for index, op in enumerate(node.ops):
            if type(op) in swaps:
                ops = [*node.ops[:index], swaps[type(op)](), *node.ops[index + 1 :]]
                yield "change the comparison", node, ast.Compare(node.left, ops, node.comparators)
    elif isinstance(node, ast.Call) and (other := _EXTREMES.get(getattr(node.func, "id", ""))):
        yield f"use {other} in", node, ast.Call(ast.Name(other, ast.Load()), node.args, [])
    elif _acts(node):
        # It stays in the tree, so that the function keeps its variables and closure.
        yield "drop", node, ast.If(ast.Constant(False), [copy.copy(node)], [])


def _acts(node):
    """Whether it is a statement that is there for its effect. Assignments are left alone."""
    if isinstance(node, ast.Expr):
        return isinstance(node.value, ast.Call)
    if isinstance(node, ast.Raise):
        return getattr(node.exc, "id", "") != "NotImplementedError"
    return isinstance(node, ast.AugAssign | ast.Delete | ast.Break | ast.Continue)


def _nested(code):
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)


def _brief(node):
    text = ast.unparse(node)
    return text if len(text) <= 70 else text[:67] + "..."

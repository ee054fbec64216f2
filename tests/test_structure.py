import ast
import doctest
import graphlib
import importlib
import inspect
import re
from pathlib import Path

import chainer
import pytest
from support import ROOT

import chainer_ub
import chainer_ub.nic

LAYERS = [
    {"__main__"},
    {"cli"},
    {"tools"},
    {"links", "optimizers", "extensions"},
    {"functions", "communicators"},
    {"parallel"},
    {"kfac"},
    {"_chainer", "torch"},
    {"convolution", "collectives"},
    {"ops", "nic"},
    {"codecs"},
    {"native", "compat"},
    {"_arrays", "_settings", "_tables"},
    {"_launcher"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}
PACKAGE = ROOT / "chainer_ub"
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "__init__.py"
}


def home(module):
    return module.split(".")[1]


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(module):
    found = (name if name in TREES else name.rpartition(".")[0] for name in imports(TREES[module]))
    return set(found) & TREES.keys()


def test_imports_point_down():
    for module in TREES:
        for other in own_imports(module):
            is_below = DEPTH[home(other)] > DEPTH[home(module)]
            assert is_below or home(other) == home(module), f"{module} imports {other}"


def test_no_files_import_each_other_in_a_circle():
    graph = {module: own_imports(module) - {module} for module in TREES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


def test_the_array_code_knows_neither_chainer_nor_mpi():
    for module, tree in TREES.items():
        tops = {name.split(".")[0] for name in imports(tree)}
        if DEPTH[home(module)] >= DEPTH["convolution"] and home(module) != "compat":
            assert not tops & {"chainer", "chainermn"}, module
        if DEPTH[home(module)] >= DEPTH["parallel"] and ".backends." not in module:
            assert "mpi4py" not in tops, module


def private_names(source):
    """Those that the source defines."""
    found = re.findall(
        r"(?:def |class |\.|^ *)(_[A-Za-z]\w*)(?=\(|(?:, [\w.]+)*(?::.*)? = )", source, re.M
    )
    return set(found)


def uses_of_private_names(module, tree, chainers, ours):
    for name in imports(tree):
        if re.match(r"chainer(mn)?\b.*\._", name):
            yield name
    inherited = {}
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and node.bases:
            bases = getattr(importlib.import_module(module), node.name).__mro__
            theirs = [each for each in bases if re.match(r"chainer(mn)?\.", each.__module__)]
            names = private_names("".join(map(inspect.getsource, theirs)))
            names -= {each.name for each in node.body if isinstance(each, ast.FunctionDef)}
            inherited |= dict.fromkeys(ast.walk(node), names)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            is_own = ast.unparse(node.value) in ("self", "super()")
            if node.attr in (inherited.get(node, ()) if is_own else chainers - ours):
                yield f"{ast.unparse(node)} in line {node.lineno}"


def test_chainers_private_names_have_one_owner():
    folder = Path(chainer.__file__).parents[1]
    chainers = private_names("".join(p.read_text() for p in folder.glob("chainer*/**/*.py")))
    assert {"_loss_scale", "_hookable", "_grad_var", "_backprop_to_all"} <= chainers
    others = {m: tree for m, tree in TREES.items() if home(m) not in ("_chainer", "compat")}
    others = {m: tree for m, tree in others.items() if ".torch" not in m}  # It may be absent.
    text = "\n".join(map(ast.unparse, others.values()))
    ours = {"_replace", "_asdict", "_fields", *re.findall(r"(?:def |self\.)(_\w+)", text)}
    found = {m: list(uses_of_private_names(m, tree, chainers, ours)) for m, tree in others.items()}
    assert not {module: uses for module, uses in found.items() if uses}
    assert list(uses_of_private_names("", ast.parse("param._loss_scale"), chainers, ours))


def assignments_to_chainer(tree):
    """To an attribute of what is imported from Chainer, or of a name that is bound to that."""
    theirs = set()

    def is_theirs(node):
        while isinstance(node, ast.Attribute | ast.Subscript):
            node = node.value
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("vars", "getattr"):
            return is_theirs(node.args[0])
        if isinstance(node, ast.Tuple | ast.List):
            return any(map(is_theirs, node.elts))
        return isinstance(node, ast.Name) and node.id in theirs

    for node in ast.walk(tree):
        match node:
            case ast.Import(names) | ast.ImportFrom(_, names):
                for alias in names:
                    if re.match(r"chainer(mn)?\b", getattr(node, "module", alias.name)):
                        theirs.add(alias.asname or alias.name.partition(".")[0])
            case ast.Assign([ast.Name(name)], value) | ast.For(ast.Name(name), value):
                theirs.update([name] if is_theirs(value) else [])
    for node in ast.walk(tree):
        match node:
            case (
                ast.Attribute(owner, _, ast.Store() | ast.Del())
                | ast.Subscript(owner, _, ast.Store() | ast.Del())
                | ast.Call(ast.Name("setattr" | "delattr" | "replaced"), [owner, *_])
                | ast.Call(ast.Attribute(_, "replaced"), [owner, *_])
                | ast.Call(ast.Attribute(ast.Call(ast.Name("vars"), [owner]), "update"))
                | ast.Call(_, [ast.Name("setattr"), owner, *_])
            ) if is_theirs(owner):
                yield ast.unparse(node)


def test_chainer_is_patched_in_few_places():
    allowed = r"chainer_ub\.(_chainer\.events|compat\b|tools\._run)"
    for module, tree in TREES.items():
        assert re.match(allowed, module) or not list(assignments_to_chainer(tree)), module


@pytest.mark.parametrize(
    "patching",
    [
        "import chainer; chainer.FunctionNode.apply = f",
        "import chainer.links as L; setattr(L.Linear, 'forward', f)",
        "import chainer; fields.replaced(chainer.Link, 'copy', f)",
        "from chainermn import communicators; vars(communicators)['name'] = f",
        "from chainer import Link; kind = Link; vars(kind).update(name=f)",
        "import chainer\nfor kind in chainer.Link, chainer.Chain: del kind.copy",
    ],
)
def test_a_patch_is_found(patching):
    assert list(assignments_to_chainer(ast.parse(patching)))


@pytest.mark.parametrize(
    "module",
    [chainer_ub, chainer_ub.nic, *(getattr(chainer_ub, name) for name in chainer_ub._SUBPACKAGES)],
)
def test_public_names_are_documented(module):
    assert all(getattr(module, name).__doc__ for name in module.__all__)


@pytest.mark.parametrize(
    "name", sorted(m for m, tree in TREES.items() if ">>>" in ast.unparse(tree))
)
def test_docstring_examples(name):
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted and not failed

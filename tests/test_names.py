"""A type's name says which type it is, anywhere in the package."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import gguf_profile


def type_names(path):
    """Classes and aliases at the top of a module. A leading underscore makes no other name."""
    for statement in ast.parse(path.read_text()).body:
        match statement:
            case ast.ClassDef(name=name) | ast.Assign(targets=[ast.Name(id=name)]) if re.match("_?[A-Z][a-z]", name):
                yield name.lstrip("_")


def test_no_two_types_share_a_name():
    homes = defaultdict(list)
    for path in Path(gguf_profile.__file__).parent.rglob("*.py"):
        for name in type_names(path):
            homes[name].append(path)
    assert {"RunInfo", "Ops"} <= homes.keys()
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}

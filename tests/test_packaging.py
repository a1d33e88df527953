"""An editable install finds files and libraries that a wheel would lack."""

import re
import sys
import tomllib
from importlib.metadata import packages_distributions

import grimp
from helpers import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def distribution(requirement):
    return re.match(r"[\w.-]+", requirement).group().lower().replace("_", "-")


def test_every_package_is_in_the_wheel():
    folders = {path.parent.relative_to(ROOT) for path in (ROOT / "gradbound").rglob("*.py")}
    packages = {".".join(folder.parts) for folder in folders} | {"gradbound.conf"}
    assert set(PROJECT["tool"]["setuptools"]["packages"]) == packages


def test_every_imported_library_is_declared():
    project = PROJECT["project"]
    extras = [
        requirement
        for extra, requirements in project["optional-dependencies"].items()
        if extra not in ("dev", "docs")
        for requirement in requirements
    ]
    declared = set(map(distribution, project["dependencies"] + extras))
    graph = grimp.build_graph("gradbound", include_external_packages=True, cache_dir=None)
    imported = {name.partition(".")[0] for name in graph.modules}
    libraries = imported - set(sys.stdlib_module_names) - {"gradbound"}
    providers = packages_distributions()
    missing = [
        name
        for name in libraries
        if not declared & set(map(distribution, providers.get(name, [name])))
    ]
    assert "torch" in libraries
    assert missing == []

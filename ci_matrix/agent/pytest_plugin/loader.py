"""Adds the plug-in to pytest's own, once a program imports pytest. Until then it loads nothing.

`sitecustomize.py` runs this text and calls `install`. Like the plug-in's modules, it is compiled under a name that is
no file's, since coverage would otherwise count its lines among the project's.
"""

import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow every Python of the step
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_PACKAGE = "_ci_matrix_pytest"
_OLDEST_PYTEST = 7


def install(folder: str) -> None:
    """Has the plug-in in this folder loaded with pytest."""
    sys.meta_path.insert(0, _PytestWatcher(folder))


class _PytestWatcher:
    """Sees the import of `_pytest.config`, which lists the plug-ins that pytest always loads."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name != "_pytest.config":
            return None
        import importlib.machinery
        import importlib.util

        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            execute = spec.loader.exec_module

            def exec_module(module: "ModuleType") -> None:
                execute(module)
                self._add_plugin(vars(module))

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec

    def _add_plugin(self, config: "dict[str, tuple[str, ...]]") -> None:
        major = getattr(sys.modules["_pytest"], "version_tuple", (0,))[0]
        if isinstance(major, int) and major >= _OLDEST_PYTEST and os.path.isdir(self._folder):
            package = sys.modules[_PACKAGE] = type(sys)(_PACKAGE)
            package.__path__ = [self._folder]
            sys.path_importer_cache[self._folder] = _PluginLoader(self._folder)
            config["default_plugins"] += (f"{_PACKAGE}.plugin",)


class _PluginLoader:
    """Finds and runs the plug-in's modules."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def find_spec(self, name: str, target: object = None) -> "ModuleSpec":
        import importlib.machinery

        return importlib.machinery.ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: "ModuleSpec") -> None:
        """Leaves that to Python."""

    def exec_module(self, module: "ModuleType") -> None:
        name = f"{module.__name__.rpartition('.')[2]}.py"
        try:
            with open(os.path.join(self._folder, name), "rb") as file:
                exec(compile(file.read(), f"<ci-matrix {name}>", "exec"), vars(module))
        except Exception:
            if name != "plugin.py":  # which is then left with no hooks, and pytest runs without it
                raise

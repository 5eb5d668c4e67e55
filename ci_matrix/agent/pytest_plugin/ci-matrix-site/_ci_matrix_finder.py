"""Adds the plug-in to pytest's own, once a program imports pytest. Until then it loads nothing."""

import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow every Python of the step
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType

_PACKAGE = "_ci_matrix_pytest"
_OLDEST_PYTEST = 7


class _Finder:
    """Sees the import of `_pytest.config`, and leaves the finding to the others."""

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
                _add_plugin(vars(module))

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def _add_plugin(config: "dict[str, tuple[str, ...]]") -> None:
    import importlib.util

    source = os.path.join(os.path.dirname(os.path.dirname(__file__)), "__init__.py")
    version = getattr(sys.modules["_pytest"], "version_tuple", (0,))
    spec = importlib.util.spec_from_file_location(_PACKAGE, source)
    if spec and isinstance(version[0], int) and version[0] >= _OLDEST_PYTEST and os.path.exists(source):
        sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
        config["default_plugins"] += (f"{_PACKAGE}.plugin",)


sys.meta_path.insert(0, _Finder())

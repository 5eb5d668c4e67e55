"""Takes this folder off `sys.path` again, waits for pytest to be imported, and runs the `sitecustomize` that it hides.

Every Python that a step starts runs this, so it is written for Python 2 as well.
"""

import os
import sys

_folder = os.path.dirname(os.path.abspath(__file__))
_entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)

if sys.version_info >= (3, 8) and "CI_MATRIX_PYTEST" in os.environ:
    with open(os.path.join(os.path.dirname(_folder), "loader.py"), "rb") as _file:
        _loader = type(sys)("_ci_matrix_loader").__dict__
        exec(compile(_file.read(), "<ci-matrix loader.py>", "exec"), _loader)
    _loader["install"](os.path.dirname(_folder))

_place = sys.path.index(_folder)
del sys.path[_place]
sys.path_importer_cache.pop(_folder, None)

# The guard ends its entry with `/.` where it stands for an unset variable. `$PYTHONPATH:lib` would then have had an
# empty entry, which means the working folder.
if _folder + "/." in _entries and len(_entries) > 1 and os.getcwd() not in sys.path[:_place]:
    sys.path[_place:] = [os.getcwd()] + [entry for entry in sys.path[_place:] if entry != os.getcwd()]

# Where there is no other, this raises the ImportError that `site` expects.
_this_module = sys.modules.pop("sitecustomize")  # Python 2 empties a module that nothing refers to
__import__("sitecustomize")

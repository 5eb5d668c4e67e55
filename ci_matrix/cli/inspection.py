from functools import partial

from ci_matrix.cli.output import with_progress
from ci_matrix.fleet.registries import inspect_images, inspect_requirements

inspect_all = partial(inspect_images, show_progress=with_progress)  # MOVED
inspected_wants = partial(inspect_requirements, show_progress=with_progress)  # MOVED

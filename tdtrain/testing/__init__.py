"""Conformance checks for your own mixer, composition or task.

Each returns None, or raises a `ConformanceError` that lists everything that is wrong.
"""

from tdtrain.testing.parts import check_composition, check_mixer
from tdtrain.testing.report import ConformanceError
from tdtrain.testing.tasks import check_task

__all__ = ["ConformanceError", "check_composition", "check_mixer", "check_task"]

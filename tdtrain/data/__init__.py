"""What a task is made of. Import from here to write your own."""

from tdtrain.data.batch import Batch
from tdtrain.data.description import Description, Scaling
from tdtrain.data.objectives import Classification, Regression
from tdtrain.data.synthetic import SyntheticTask
from tdtrain.data.task import Task

__all__ = ["Batch", "Classification", "Description", "Regression", "Scaling", "SyntheticTask", "Task"]

"""What a task is made of. Import from here to write your own."""

from tdtrain.data.batch import Batch
from tdtrain.data.description import Description, Scaling
from tdtrain.data.draws import Draw
from tdtrain.data.objectives import Classification, Objective, Regression, Tally
from tdtrain.data.planes import Planes
from tdtrain.data.synthetic import SyntheticTask
from tdtrain.data.task import Findings, Forward, Predict, Split, Task

__all__ = [
    "Batch",
    "Classification",
    "Description",
    "Draw",
    "Findings",
    "Forward",
    "Objective",
    "Planes",
    "Predict",
    "Regression",
    "Scaling",
    "Split",
    "SyntheticTask",
    "Tally",
    "Task",
]

"""Images with their predicted classes."""

import math
from collections.abc import Sequence

from matplotlib.figure import Figure
from torch import Tensor

from tdtrain.figures.style import literal, new_figure

COLUMNS = 8


def pictures_figure(images: Tensor, true: Sequence[object], predicted: Sequence[object]) -> Figure:
    """`images` are `(N, H, W, C)` in [0, 1]. A mistake is red, with the true class beneath.

    Three channels are shown as RGB, and any other number as their mean.
    """
    images = images if images.shape[-1] == 3 else images.mean(-1, keepdim=True)
    rows = math.ceil(len(images) / COLUMNS)
    figure = new_figure(11, 1.7 * rows)
    for index, (image, right, guess) in enumerate(zip(images, true, predicted, strict=True)):
        axes = figure.add_subplot(rows, COLUMNS, index + 1, xticks=[], yticks=[])
        axes.imshow(image.expand(-1, -1, 3).numpy())
        axes.set_title(literal(guess), fontsize="small", color="black" if guess == right else "red")
        axes.set_xlabel("" if guess == right else literal(right), fontsize="small")
    return figure

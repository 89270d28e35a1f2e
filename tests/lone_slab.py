from tdtrain.data.share import Share
from tdtrain.lattice.slab import Slab


class Alone(Share):
    """A slab without its group: making one takes no traffic."""

    def __init__(self, *slab):
        self.slab = Slab(*slab)
        self.cut = self.slab.cut

    def span(self, length):
        return slice(self.slab.start, self.slab.stop)

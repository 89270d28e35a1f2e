"""One lattice over several processes."""

from tdtrain.lattice.slab import Slab
from tdtrain.parallel.splitting import check_splittable, group_of, split_model

__all__ = ["Slab", "check_splittable", "group_of", "split_model"]

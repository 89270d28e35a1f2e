"""NCCL's two rules that Gloo lacks: it takes only tensors on a card, and leaving it is a collective."""

from contextlib import contextmanager
from unittest import mock

from torch import distributed
from torch.distributed import device_mesh
from torch.distributed import distributed_c10d as c10d

from emulation.operators import tensors_in

COLLECTIVES = (
    "all_reduce",
    "all_gather",
    "all_gather_into_tensor",
    "all_to_all_single",
    "broadcast",
    "reduce",
)


@contextmanager
def nccl_over_gloo():
    """Inside it, a default process group that asks for NCCL runs on Gloo, under NCCL's rules."""
    nccl_groups = []

    def init_process_group(backend=None, *, device_id=None, **options):
        c10d.init_process_group("gloo", **options)
        if backend == "nccl":
            nccl_groups.append(distributed.group.WORLD)

    def is_nccl(group):
        return (group or distributed.group.WORLD) in nccl_groups

    def destroy_process_group(group=None):
        if is_nccl(group):
            _wait_for_all_to_leave()
            nccl_groups.clear()
        c10d.destroy_process_group(group)

    def on_cards_only(collective):
        def checked(*args, **kwargs):
            groups = (value for value in (*args, *kwargs.values()) if isinstance(value, c10d.ProcessGroup))
            if is_nccl(next(groups, None)) and any(tensor.is_cpu for tensor in tensors_in(args, kwargs)):
                raise RuntimeError(f"NCCL's {collective.__name__} was given a tensor on the CPU.")
            return collective(*args, **kwargs)

        return checked

    def new_group(*args, backend=None, **options):
        """A device mesh that finds Gloo beside a card asks for NCCL as well."""
        return c10d.new_group(*args, **options)

    collectives = mock.patch.multiple(
        distributed,
        init_process_group=init_process_group,
        destroy_process_group=destroy_process_group,
        **{name: on_cards_only(getattr(distributed, name)) for name in COLLECTIVES},
    )
    with collectives, mock.patch.object(device_mesh, "new_group", new_group):
        yield


def _wait_for_all_to_leave():
    """Through the store, since a barrier could be paired with another process's pending collective."""
    store = c10d._get_default_store()
    store.set(f"leaving/{distributed.get_rank()}", "")
    store.wait([f"leaving/{rank}" for rank in range(distributed.get_world_size())])
    distributed.barrier()

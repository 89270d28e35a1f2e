"""`tdtrain export`."""

from tdtrain.cli.overrides import own_keys
from tdtrain.cli.stored import StoredRun
from tdtrain.errors import UsageError
from tdtrain.files import write_bytes
from tdtrain.training.display import say
from tdtrain.training.exporting import export_program


def main(arguments: list[str]) -> None:
    keys = own_keys(arguments, ["run", "output"], {"trust_code": False})
    run = StoredRun(keys)
    output, lattice = run.output(keys["output"]), run.description.lattice
    if output.suffix != ".pt2":
        raise UsageError(f"output={output} must end in .pt2, which torch.export.load expects.")
    program, steps = export_program(run.model())
    write_bytes(output, program)
    shape = ", ".join(
        map(str, ["B", *[steps or "T"] * lattice.time, *lattice.shape, run.description.d_input])
    )
    say(f"Wrote {output}. Call torch.export.load({str(output)!r}).module() on a tensor of shape ({shape}).")

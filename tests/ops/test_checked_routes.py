"""No route serves a call before it has agreed with its twin."""

import json

import pytest
import torch
from emulation import OperatorLog
from torch.utils.checkpoint import checkpoint

import tdtrain
from tdtrain.doctor.routes import check_routes
from tdtrain.ops import routes, selective_scan
from tdtrain.ops.library import instruction_set
from tdtrain.ops.routes import Operation, failed_routes, routes_in_use
from tdtrain.ops.trial import leaf, sample


def raising(x):
    raise ImportError("no such kernel")


def failing_backward(x):
    y = x.sin()
    y.register_hook(raising)
    return y


WRONG = {
    "output": lambda x: x.sin() * 1.001,
    "gradient": lambda x: x.sin().detach() + (x - x.detach()),
    "no gradient": lambda x: x.sin().detach(),
    "shape": lambda x: x.sin().unsqueeze(0),
    "NaN": lambda x: x.sin() * torch.nan,
    "error": raising,
    "error in the backward pass": failing_backward,
    "declines its samples": lambda x: None if len(x) == 5 else x.cos(),
}


@pytest.fixture
def sine(monkeypatch):
    monkeypatch.setattr(routes, "OPERATIONS", {})

    @Operation
    def sine(x):
        return x.sin()

    sine.checked_on(lambda dtype, width: [sample(leaf(5, width, dtype=dtype))])
    return sine


@pytest.fixture
def wrong_scan(monkeypatch):
    for name, fresh in {"routes": [], "verdicts": {}, "faults": {}}.items():
        monkeypatch.setattr(selective_scan, name, fresh)
    selective_scan.route("cpu", name="planted")(lambda *inputs: selective_scan.twin(*inputs).flip(1))


@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_route_is_named_once_and_the_twin_takes_its_place(fault, sine, caplog):
    sine.route("cpu", name="planted")(WRONG[fault])
    x = torch.randn(3, 4, requires_grad=True)
    for _ in range(2):
        assert torch.equal(y := sine(x), x.sin())
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], x.cos())
    assert caplog.text.count("sine goes without its route planted") == 1
    assert (routes_in_use(), [*failed_routes()]) == ({"sine": ["twin"]}, ["sine: planted"])


def test_a_right_route_is_checked_once_for_each_dtype_and_can_be_turned_off(sine, monkeypatch):
    lengths = []
    sine.route("cpu", name="right")(lambda x: lengths.append(len(x)) or x.sin())
    for x in (torch.ones(2), torch.ones(3), torch.ones(4).double()):
        sine(x)
    monkeypatch.setenv("TDTRAIN_ROUTES_OFF", "other,right")
    sine(torch.ones(6).half())
    assert lengths == [5, 2, 3, 5, 4]
    assert routes_in_use() == {"sine": ["right", "twin"]}


def test_a_route_that_raises_later_is_dropped_but_not_for_bad_arguments(sine):
    sine.route("cpu", name="small")(lambda x: x.sin() if len(x) <= 5 else x.view(-1, 999))
    sine(torch.ones(2))
    sine.twin, twin = lambda x: x.view(-1, 999), sine.twin
    with pytest.raises(RuntimeError, match="invalid"):
        sine(torch.ones(6))
    assert not failed_routes()
    sine.twin = twin
    assert torch.equal(sine(torch.ones(6)), torch.ones(6).sin())
    assert [*failed_routes()] == ["sine: small"]


@pytest.mark.parametrize(
    "scope",
    [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")],
)
def test_a_check_passes_anywhere_and_leaves_no_trace(scope, sine):
    sine.route("cpu", name="right")(lambda x: x.sin())
    x, state = torch.ones(2), torch.get_rng_state()
    with scope(), OperatorLog() as log:
        sine(x)
    assert routes_in_use() == {"sine": ["right"]}
    assert [call.name for call in log.calls] == ["sin"]
    assert torch.equal(torch.get_rng_state(), state)


def test_a_check_inside_a_recomputed_block_saves_nothing(sine):
    sine.route("cpu", name="right")(lambda x: x.sin())
    x = torch.ones(2, requires_grad=True)
    checkpoint(sine, x, use_reentrant=False).sum().backward()
    assert torch.equal(x.grad, x.cos())


@pytest.mark.slow
@pytest.mark.parametrize(("route", "served"), [(WRONG["gradient"], "twin"), (lambda x: x.sin(), "planted")])
def test_a_compiler_checks_a_route_before_it_takes_it_into_the_graph(route, served, sine):
    torch._dynamo.reset()
    sine.route("cpu", name="planted")(route)
    x = torch.ones(3, requires_grad=True)
    torch.compile(lambda x: sine(x), backend="aot_eager", fullgraph=True)(x).sum().backward()
    assert torch.equal(x.grad, x.cos())
    assert routes_in_use() == {"sine": [served]}


@pytest.mark.slow
def test_a_run_names_its_routes_and_the_one_that_failed(tmp_path, wrong_scan, no_figures):
    task = {"name": "cumsum", "shape": [3, 4]}
    model = {"name": "axial", "d_model": 8, "n_layers": 2}
    tdtrain.train(task, model=model, mixer="mamba", trainer={"max_steps": 1}, out=tmp_path)
    record = json.loads((tmp_path / "run.json").read_text())
    assert (record["routes"]["selective_scan"], record["routes"]["rms_norm"]) == (["twin"], ["few passes"])
    assert "from the twin's" in record["failed_routes"]["selective_scan: planted"]


def test_doctor_names_each_route_that_passes():
    finding, *_ = check_routes()
    assert finding.result == "ok"
    assert "attend: products, sdpa" in finding.detail
    assert finding.detail.count("c++") == (7 if instruction_set() else 0)


def test_doctor_names_a_route_that_fails(wrong_scan):
    finding, *_ = check_routes()
    assert finding.result == "note"
    assert finding.detail.startswith("selective_scan goes without planted")


@pytest.mark.gpu
def test_doctor_checks_a_cards_routes():
    _, finding = check_routes()
    assert finding.result == "ok", finding.detail
    assert "varlen" in finding.detail or torch.__version__ < "2.11" or "float32" in finding.check

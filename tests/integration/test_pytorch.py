"""Under each PyTorch feature, the losses give the results of plain eager mode."""

import contextlib
import inspect
import io
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from survext._common.loss_inputs import LikelihoodInputs
from survext._common.outcomes import Outcomes
from survext.ops import cox, likelihood
from survext.ops.risk_sets import risk_sets_operator
from tests.support.backends import compute_value_and_gradient, move_to_device, requires_torchscript
from tests.support.input_factories import LOSS_NAMES, make_public_loss_inputs

pytestmark = pytest.mark.parametrize("loss_name", LOSS_NAMES)


def make_unary_loss(loss_name, device, row_count=30, dtype=torch.float32):
    """Returns the loss as a function of `log_hz` alone, and a `log_hz`."""
    loss, inputs = make_public_loss_inputs(loss_name, row_count, dtype)
    inputs = move_to_device(inputs, device)
    log_hz = inputs.pop("log_hz")
    return lambda log_hz, **options: loss(log_hz, **inputs, **options), log_hz


@pytest.fixture
def compiler():
    torch.compiler.reset()
    return CompileCounterWithBackend("inductor")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_with_grad_scaler(loss_name, device, dtype):
    loss, log_hz = make_unary_loss(loss_name, device)
    features = torch.randn(*log_hz.shape, 3, device=device)
    model = nn.Linear(3, 1, bias=False, device=device)
    expected = torch.autograd.grad(loss(model(features)[..., 0]), model.weight)[0]
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1), torch.amp.GradScaler(device, 256.0)

    def run_step(features):
        old_weight = model.weight.detach().clone()
        optimizer.zero_grad()
        with torch.autocast(device, dtype):
            output = model(features)[..., 0]
            value = loss(output, checks=False)
        assert (output.dtype, value.dtype) == (dtype, torch.float32)
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()
        return old_weight - model.weight

    assert (run_step(features) - expected).norm() < 8 * torch.finfo(dtype).eps * expected.norm()
    assert not run_step(features * torch.nan).any()
    assert scaler.get_scale() == 128


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compile_with_dynamic_rows(loss_name, device, reduction, compiler):
    loss = make_public_loss_inputs(loss_name)[0]

    def compute_scaled_loss(log_hz, **inputs):
        return loss(2 * log_hz, **inputs, reduction=reduction)

    compiled = torch.compile(compute_scaled_loss, backend=compiler, fullgraph=True, dynamic=True)
    for row_count in (30, 47, 200):
        inputs = move_to_device(make_public_loss_inputs(loss_name, row_count)[1], device)
        assert_close(
            compute_value_and_gradient(compiled, **inputs),
            compute_value_and_gradient(compute_scaled_loss, **inputs),
        )
    assert compiler.frame_count == 1
    inputs["time"][inputs["weight"] > 0] = -1
    assert compiled(**inputs).isnan().all()


def test_compile_with_sizes_that_become_dynamic(loss_name, device, compiler):
    loss, inputs = make_public_loss_inputs(loss_name)
    inputs = move_to_device(inputs, device)
    for dim in range(inputs["log_hz"].ndim):
        torch._dynamo.maybe_mark_dynamic(inputs["log_hz"], dim)
    assert_close(torch.compile(loss, backend="aot_eager", fullgraph=True)(**inputs), loss(**inputs))


def test_compile_with_checks(loss_name, device, compiler):
    loss, log_hz = make_unary_loss(loss_name, device)
    compiled = torch.compile(lambda x: loss(x, checks=True), backend="aot_eager", fullgraph=True)
    assert_close(compiled(log_hz), loss(log_hz))
    with pytest.raises(ValueError, match="log_hz is NaN"):
        compiled(log_hz * torch.nan)


@requires_torchscript
def test_torchscript_matches_eager(loss_name, device):
    loss, inputs = make_public_loss_inputs(loss_name)
    inputs = move_to_device(inputs, device)
    scripted = torch.jit.script(loss)
    for _ in range(3):  # TorchScript optimizes after profiling the first calls.
        assert_close(
            compute_value_and_gradient(scripted, **inputs),
            compute_value_and_gradient(loss, **inputs),
        )
    buffer = io.BytesIO()
    torch.jit.save(scripted, buffer)
    call = inspect.signature(loss).bind(**inputs)
    call.apply_defaults()  # torch drops a saved function's defaults.
    assert torch.jit.load(io.BytesIO(buffer.getvalue()))(*call.args) == loss(**inputs)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_graph_is_recorded_without_grad_mode(loss_name, device, mode):
    loss, log_hz = make_unary_loss(loss_name, device)
    with mode():
        value = make_unary_loss(loss_name, device)[0](log_hz.requires_grad_())
    assert not value.requires_grad
    assert value == loss(log_hz)


def test_repeated_backward_gives_equal_gradients(loss_name, device):
    loss, log_hz = make_unary_loss(loss_name, device)
    value = loss(log_hz.requires_grad_())
    first, second = (torch.autograd.grad(value, log_hz, retain_graph=True) for _ in range(2))
    assert_close(first, second, rtol=0, atol=0)


def test_modifying_log_hz_before_backward_raises(loss_name, device):
    loss, log_hz = make_unary_loss(loss_name, device)
    output = 1 * log_hz.requires_grad_()
    value = loss(output)
    output += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointed_gradient_matches_eager(loss_name, device, use_reentrant):
    loss, log_hz = make_unary_loss(loss_name, device)
    checkpoint(
        lambda x: loss(x.tanh()), log_hz.requires_grad_(), use_reentrant=use_reentrant
    ).backward()
    assert_close(log_hz.grad, *torch.autograd.grad(loss(log_hz.tanh()), log_hz))


@pytest.mark.parametrize("dim", [0, -1])
def test_vmap_over_an_ensemble(loss_name, device, dim):
    loss, log_hz = make_unary_loss(loss_name, device)
    members = [(log_hz * scale).requires_grad_() for scale in (1, -2, 0.5)]
    values = torch.stack([loss(member) for member in members])
    gradients = torch.stack(torch.autograd.grad(values.sum(), members))
    ensemble = torch.stack(members, dim)
    assert_close(torch.func.grad(loss)(members[0]), gradients[0])
    assert_close(torch.vmap(torch.func.grad_and_value(loss), dim)(ensemble), (gradients, values))
    through_vmap = torch.autograd.grad(torch.vmap(loss, dim)(ensemble).sum(), members)
    assert_close(torch.stack(through_vmap), gradients)


def test_torch_func_hessian_matches_autograd(loss_name, device):
    loss, log_hz = make_unary_loss(loss_name, device, row_count=9, dtype=torch.float64)
    hessian = torch.autograd.functional.hessian(loss, log_hz)
    assert hessian.any()
    assert_close(torch.func.jacrev(torch.func.grad(loss))(log_hz), hessian)


def test_forward_mode_raises(loss_name, device):
    loss, log_hz = make_unary_loss(loss_name, device)
    with pytest.raises(NotImplementedError, match="jvp"):
        torch.func.jvp(loss, (log_hz,), (log_hz,))
    for context in (contextlib.nullcontext(), torch.device(device)):  # Direct, and dispatched.
        with context, forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
            loss(forward_ad.make_dual(log_hz, log_hz))


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_operators_pass_opcheck(loss_name, device, reduction):
    inputs = move_to_device(make_public_loss_inputs(loss_name)[1], device)
    outcomes = Outcomes(**{name: inputs.get(name) for name in Outcomes._fields})
    log_hz, eval_time = inputs["log_hz"].requires_grad_(), inputs.get("eval_time")
    if loss_name == "flexible":
        native_loss = likelihood.native_loss
        args = LikelihoodInputs(log_hz, eval_time, *outcomes, None, "flexible", False, reduction)
    else:
        native_loss = cox.native_loss
        torch.library.opcheck(risk_sets_operator, outcomes)
        risk_sets = risk_sets_operator(*outcomes) if reduction == "none" else None
        args = cox.pack_inputs(log_hz, eval_time, outcomes, True, reduction, risk_sets)
    torch.library.opcheck(native_loss.forward_operator, (*args, False))
    args = args._replace(log_hz=log_hz.detach())
    loss, state = native_loss.forward_operator(*args, False)
    torch.library.opcheck(native_loss.backward_operator, (torch.ones_like(loss), state, *args))


@pytest.mark.filterwarnings("error:Dynamo")
def test_transforms_inside_compile(loss_name):
    loss, inputs = make_public_loss_inputs(loss_name)
    ensemble = inputs.pop("log_hz") * torch.tensor([1.0, 2]).view(
        2, *[1] * (1 + (loss_name != "vector"))
    )
    gradients = torch.vmap(torch.func.grad(lambda x: loss(x, **inputs)))
    torch.compiler.reset()
    assert_close(torch.compile(gradients, backend="aot_eager")(ensemble), gradients(ensemble))


class PenalizedLoss(nn.Module):
    """The penalty gives the output a gradient, so a loss without one would go unnoticed."""

    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def forward(self, log_hz, **inputs):
        return self.loss(log_hz, **inputs) + 0.01 * log_hz.square().sum()


@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_has_the_gradient(loss_name, device, strict):
    loss, inputs = make_public_loss_inputs(loss_name)
    inputs, module = move_to_device(inputs, device), PenalizedLoss(loss)
    log_hz = inputs.pop("log_hz")
    program = torch.export.export(module, (log_hz,), inputs, strict=strict)
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    buffer.seek(0)
    expected = compute_value_and_gradient(module, -log_hz, **inputs)
    for each in (program, torch.export.load(buffer)):
        assert_close(compute_value_and_gradient(each.module(), -log_hz, **inputs), expected)


@pytest.mark.parametrize(
    "tracer", ["make_fx", "pre_dispatch", pytest.param("jit", marks=requires_torchscript)]
)
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_traced_graph_has_the_gradient(loss_name, tracer):
    loss, log_hz = make_unary_loss(loss_name, "cpu")
    if tracer == "jit":
        traced = torch.jit.trace(lambda x: loss(x), log_hz)
    else:
        traced = make_fx(lambda x: loss(x), pre_dispatch=tracer == "pre_dispatch")(log_hz)
    expected = compute_value_and_gradient(loss, -log_hz)
    assert_close(compute_value_and_gradient(traced, -log_hz), expected)


def compute_gradient_of_gradient_penalty(loss, log_hz):
    log_hz = log_hz.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(loss(log_hz), log_hz, create_graph=True)
    return torch.autograd.grad(gradient.square().sum() + log_hz.sum(), log_hz)[0]


def test_second_derivatives_through_the_eager_compile_backend(loss_name, device, compiler):
    loss, log_hz = make_unary_loss(loss_name, device, row_count=9, dtype=torch.float64)
    compiled = torch.compile(loss, backend="eager", fullgraph=True)
    expected = torch.autograd.functional.hessian(loss, log_hz)
    assert expected.any()
    assert_close(torch.autograd.functional.hessian(compiled, log_hz), expected)
    assert_close(
        compute_gradient_of_gradient_penalty(compiled, log_hz),
        compute_gradient_of_gradient_penalty(loss, log_hz),
    )


def test_second_derivatives_through_aot_autograd_raise(loss_name, device, compiler):
    """As they do for a loss in plain PyTorch."""
    loss, log_hz = make_unary_loss(loss_name, device, row_count=9)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    with pytest.raises(RuntimeError, match=r"double backward|donated buffers"):
        compute_gradient_of_gradient_penalty(compiled, log_hz)


@pytest.mark.parametrize("checks", [None, False, True])
def test_only_the_checked_operator_is_cudagraph_unsafe(loss_name, checks, compiler):
    loss, log_hz = make_unary_loss(loss_name, "cpu")
    operators = []

    def record_operators(graph_module, example_inputs):
        operators.extend(node.target for node in graph_module.graph.nodes)
        return graph_module

    torch.compile(lambda x: loss(x, checks=checks), backend=record_operators)(log_hz)
    (operator,) = [each for each in operators if getattr(each, "namespace", "") == "survext"]
    assert (torch.Tag.cudagraph_unsafe in operator.tags) == bool(checks)


def test_modifying_a_label_before_backward_raises(loss_name, device):
    loss, inputs = make_public_loss_inputs(loss_name)
    inputs = move_to_device(inputs, device)
    inputs["log_hz"].requires_grad_()
    value = loss(**inputs)
    inputs["time"] += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.backward()


def test_backward_frees_the_saved_tensors(loss_name, device):
    loss, inputs = make_public_loss_inputs(loss_name)
    inputs = move_to_device(inputs, device)
    inputs["log_hz"] = 1 * inputs["log_hz"].requires_grad_()
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in inputs.values()]
    value = loss(**inputs)
    del inputs
    assert all(storage() is not None for storage in storages)
    value.backward()
    assert all(storage() is None for storage in storages)
    with pytest.raises(RuntimeError, match="second time"):
        value.backward()


def test_backward_reads_the_tensors_that_hooks_unpack(loss_name, device):
    loss, inputs = make_public_loss_inputs(loss_name)
    inputs = move_to_device(inputs, device)
    log_hz = inputs.pop("log_hz").requires_grad_()
    (expected,) = torch.autograd.grad(loss(log_hz, **inputs), log_hz)
    output = 1 * log_hz
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        value = loss(output, **inputs)
    for tensor in (output.detach(), *inputs.values()):
        tensor.zero_()
    assert_close(torch.autograd.grad(value, log_hz)[0], expected, rtol=0, atol=0)


def test_batched_grad_outputs(loss_name, device):
    loss, log_hz = make_unary_loss(loss_name, device, row_count=9)

    def compute_terms(log_hz):
        return loss(log_hz, reduction="none")

    jacobian = torch.autograd.functional.jacobian
    assert_close(jacobian(compute_terms, log_hz, vectorize=True), jacobian(compute_terms, log_hz))

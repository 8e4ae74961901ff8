"""What only a real GPU can show."""

import warnings

import pytest
import torch
from typer.testing import CliRunner

import uavkernels
from uavkernels import ops
from uavkernels.cli import app
from uavkernels.errors import BackendError, FallbackWarning
from uavkernels.ops.gpu import choice, self_check
from uavkernels.ops.gpu.availability import GPU_BACKENDS, why_absent
from uavkernels.ops.gpu.operation import tensors_of
from uavkernels.ops.gpu.survey import DTYPES, survey
from uavkernels.ops.registration import OPERATIONS
from uavkernels.workloads import workloads
from uavkernels.workloads.comparison import relative_error

from ..ops.harness import LAYOUTS, NATIVE_EXAMPLES, Call, Recorder, depthwise, with_batch
from .stand_ins import DEVICE

pytestmark = [pytest.mark.gpu, pytest.mark.needs_gpu]


def banded(shape=(2, 19, 9, 11)):
    return depthwise(shape, [(31, 31), (5, 5)])


each_kernel = pytest.mark.parametrize("example", [*NATIVE_EXAMPLES, banded])


@pytest.fixture(params=GPU_BACKENDS)
def gpu_backend(request):
    if reason := why_absent(request.param, DEVICE):
        pytest.skip(reason)
    with uavkernels.backend(request.param):
        yield request.param


def on_gpu(call, device=DEVICE):
    return call.map(lambda _, tensor: tensor.to(device))


def expected_results(call):
    """A gradient for the output, and the float64 results for it."""
    with uavkernels.backend("reference"):
        grad = torch.randn(call().shape)
        return grad, call.map(lambda _, tensor: tensor.double()).results(grad)


def assert_close(found, expected):
    for name, wanted in expected.items():
        error = (found[name].cpu() - wanted).abs().max()
        assert error <= 1e-4 * max(1, wanted.abs().max()), name


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda operation: operation.name)
def test_every_tile_of_every_route(gpu_backend, operation, dtype):
    if gpu_backend not in operation.gpu.BACKENDS:
        pytest.skip("it has no such kernels")
    findings = list(survey(operation, gpu_backend, DEVICE, dtype))
    assert findings
    assert [finding for finding in findings if finding.fault] == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("workload", workloads(), ids=lambda workload: workload.case)
def test_the_papers_shapes_on_tuned_tiles(gpu_backend, workload, dtype):
    inputs = workload.inputs(True, 3, dtype, DEVICE)
    grad = torch.randn_like(workload.exact(inputs)).to(dtype)

    def results(function, tensors):
        tensors = [tensor.detach().requires_grad_() for tensor in tensors]
        out = function(*tensors)
        return [out.detach(), *torch.autograd.grad(out, tensors, grad.to(out.dtype))]

    exact = results(workload.on("reference"), [tensor.double() for tensor in inputs])
    for _ in range(2):  # While tuning, and after it.
        for index, (found, wanted) in enumerate(
            zip(results(workload.run, inputs), exact, strict=True)
        ):
            # By the norm: among millions of elements, some sit where a derivative jumps.
            error = (found - wanted).norm() / wanted.norm()
            jumps = index - 1 in workload.positions
            assert error < (1e-2 if jumps or dtype == torch.bfloat16 else 1e-4), index


@each_kernel
def test_the_default_is_a_kernel_that_passed_its_check(example):
    call = example()
    grad, expected = expected_results(call)
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        assert_close(on_gpu(call).results(grad.to(DEVICE)), expected)
    assert choice._faults


@each_kernel
def test_a_side_stream(gpu_backend, example):
    """The inputs are written late on that stream, so a kernel on any other would read zeros."""
    call = example()
    grad, expected = expected_results(call)
    ready, grad = on_gpu(call), grad.to(DEVICE)
    ready.results(grad)
    late = ready.map(lambda _, tensor: torch.zeros_like(tensor))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        assert_close(late.map(lambda name, t: t.copy_(ready.tensors[name])).results(grad), expected)


@each_kernel
def test_tensors_on_a_gpu_that_is_not_the_current_one(gpu_backend, example):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is one GPU")
    call = example()
    grad, expected = expected_results(call)
    assert_close(on_gpu(call, "cuda:1").results(grad.to("cuda:1")), expected)
    assert torch.cuda.current_device() == 0


@each_kernel
def test_mixed_devices_are_refused(example):
    call = example()
    main = next(iter(call.tensors))
    with pytest.raises(ValueError, match=f"is on cpu, but {main} is on cuda:0"):
        call.map(lambda name, tensor: tensor.to(DEVICE) if name == main else tensor)()


def capture(call, grad):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, call.results(grad)


@each_kernel
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_cuda_graph_replays_on_new_data(gpu_backend, example, deterministic):
    static, call = on_gpu(example()), example()
    grad, expected = expected_results(call)
    grad = grad.to(DEVICE)
    torch.use_deterministic_algorithms(deterministic)
    try:
        static.results(grad)
        graph, found = capture(static, grad)
    finally:
        torch.use_deterministic_algorithms(False)
    static.map(lambda name, tensor: tensor.copy_(call.tensors[name]))
    graph.replay()
    assert_close(found, expected)


def test_a_capture_neither_checks_kernels_nor_trusts_unchecked_ones(monkeypatch):
    call = depthwise()
    grad, expected = expected_results(call)
    call, grad = on_gpu(call), grad.to(DEVICE)
    with uavkernels.backend("reference"):
        call.results(grad)
    monkeypatch.setattr(choice, "_faults", {})
    monkeypatch.setattr(choice, "_scripts", {})
    monkeypatch.setattr(self_check, "check", lambda *_: pytest.fail("checked during a capture"))
    monkeypatch.setattr(ops.depthwise.gpu, "forward", lambda *_: pytest.fail("trusted"))
    with pytest.warns(FallbackWarning, match="must run once before"):
        graph, found = capture(call, grad)
    graph.replay()
    assert_close(found, expected)
    with uavkernels.backend("triton"), pytest.raises(BackendError, match="must run once before"):
        capture(call, grad)


@each_kernel
def test_compile_at_two_shapes(example):
    second = banded((3, 8, 5, 4)) if example is banded else with_batch(example, 3)
    calls = example(), second.map(lambda _, tensor: LAYOUTS["channels_last"](tensor))
    torch._dynamo.reset()
    compiled = torch.compile(calls[0].function, fullgraph=True)
    for call in calls:
        grad, expected = expected_results(call)
        assert_close(Call(compiled, on_gpu(call).tensors).results(grad.to(DEVICE)), expected)


@each_kernel
@pytest.mark.parametrize("devices", [("cpu", DEVICE), (DEVICE, "cpu")])
def test_a_graph_can_move_between_devices(example, devices):
    call = example().map(lambda _, tensor: tensor.half())
    with Recorder() as recorder:
        on_gpu(call, devices[0])()
    ((op, arguments),) = recorder.calls
    moved = torch.utils._pytree.tree_map_only(torch.Tensor, lambda t: t.to(devices[1]), arguments)
    found, expected = (tensors_of([op(*inputs)])[0].cpu() for inputs in (moved, arguments))
    assert relative_error(found, expected) < 5e-3


def test_compile_with_cuda_graphs():
    torch._dynamo.reset()
    compiled = None
    for _ in range(4):
        call = depthwise(kernels=[(3, 3), (1, 5)])  # Its tables are made inside the first run.
        compiled = compiled or torch.compile(call.function, mode="reduce-overhead")
        found = compiled(**on_gpu(call).tensors)
        assert relative_error(found.cpu(), call()) < 1e-5


@each_kernel
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_the_fakes_match_the_kernels(gpu_backend, example, layout):
    call = on_gpu(example()).map(lambda _, tensor: LAYOUTS[layout](tensor.bfloat16()))
    grad = torch.randn_like(call())
    with Recorder() as recorder:
        call.results(grad)
    assert len(recorder.calls) == 2 or (gpu_backend, recorder.calls) == ("cuda", [])
    for op, arguments in recorder.calls:
        arguments = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)
        torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))


def test_tf32_is_used_only_when_torch_allows_it(monkeypatch):
    query, key, value = torch.randn(3, 2, 64, 2, 32, device=DEVICE)
    exact = ops.multi_head_attention(query.double(), key.double(), value.double())
    assert relative_error(ops.multi_head_attention(query, key, value), exact) < 3e-6
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert relative_error(ops.multi_head_attention(query, key, value), exact) < 1e-2


def test_more_than_2_to_the_31_elements(gpu_backend):
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("it needs 20 GB of GPU memory")
    image = torch.randn(1, 64, 64, 64, device=DEVICE).bfloat16()
    x = image.expand(2**13 + 1, -1, -1, -1).contiguous(memory_format=torch.channels_last)
    assert x.numel() > 2**31
    weight, ones = torch.randn(64, 1, 3, 3, device=DEVICE), torch.ones(64, device=DEVICE)
    offsets = torch.randn(1, 2, 64, 64, device=DEVICE)
    for function in (
        lambda x: ops.multi_kernel_depthwise_conv2d(x, [weight]),
        lambda x: ops.deformable_grid_sample(x, offsets.expand(len(x), -1, -1, -1)),
        *[lambda x: ops.fft_channel_attention(x, ones[:, None, None], ones, ones)]
        * (gpu_backend == "triton"),
    ):
        torch.testing.assert_close(function(x)[-1:], function(image))


def test_a_launch_error_is_raised():
    if reason := why_absent("cuda", DEVICE):
        pytest.skip(reason)
    from uavkernels.ops.gpu.cuda_launch import launch

    x = torch.ones(1, 8, device=DEVICE)
    with pytest.raises(RuntimeError, match="CUDA error"):
        launch("convolve", 8, x, x, x, x, (0, 1, 1, 8, 1, 1, 1))  # A grid of no blocks.
    assert x.sum() == 8


def test_info_names_the_gpu():
    output = CliRunner().invoke(app, ["info"]).output
    assert torch.cuda.get_device_name() in output
    assert "back end on cuda:0" in output

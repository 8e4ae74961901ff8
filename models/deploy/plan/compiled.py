"""A network's plan for one input size: making it, checking it and replaying it."""

import numpy as np
import torch
from torch import Tensor, nn

from uavkernels.allocator import release_freed_memory
from uavkernels.models.deploy.plan import encoding, memory
from uavkernels.models.deploy.plan.fusion import fuse
from uavkernels.models.deploy.plan.lowering import lower
from uavkernels.models.deploy.plan.recording import PlanError, record, run_eagerly
from uavkernels.models.deploy.plan.reordering import convolve_before_enlarging
from uavkernels.models.deploy.plan.steps import KernelCall, Pair, TorchCall
from uavkernels.models.deploy.plan.views import Buffer, View
from uavkernels.ops import extension
from uavkernels.ops.torch_internals import tree_leaves

# The largest error that a new plan may have, as a share of the result's norm. Rounding stays far
# below that.
TOLERANCE = 1e-3


class Plan:
    """Runs a network of float32 on the CPU, for images of one size, in batches of any size.

    It holds the steps for one image, so an image's results depend neither on its batch nor on the
    number of threads. Several threads may call it at once.

    Args:
        network: The fused network.
        size: The images' height and width.
        sibling: The network's plan for another size. The two then share their arenas' memory, and
            as the network is known to record well, this one is checked on the recorded image.

    Raises:
        PlanError: The network cannot be recorded, or its plan gives other results than it does.
    """

    def __init__(self, network: nn.Module, size: Pair, sibling: "Plan | None" = None) -> None:
        self.size = size
        random = np.random.default_rng(0)
        image = random.integers(256, size=(1, *size, 3), dtype=np.uint8)
        graph, (expected, selections) = record(network, image)
        release_freed_memory()  # The plan will not need the activations of either run again.
        if sibling is None:
            # A second image shows whatever the recording took for a constant.
            image = random.integers(256, size=(1, *size, 3), dtype=np.uint8)
            expected, selections = run_eagerly(network, image)
            release_freed_memory()
        if len(selections) != len(graph.selections):
            raise PlanError("its ops depend on the image")
        lower(graph)
        convolve_before_enlarging(graph)
        fuse(graph)
        memory.gather_results(graph)
        memory.remove_copies(graph)
        self._results, self._offsets = graph.results, memory.place(graph)
        self.arena_floats = max(
            offset + memory.floats_in(buffer) for buffer, offset in self._offsets.items()
        )
        self._program = extension.kernels.new_program()
        self._calls: list[KernelCall] = []  # They keep the constants alive.
        # Each op that runs in PyTorch, after the number of kernel calls that come before it.
        self._in_torch: list[tuple[int, TorchCall]] = []
        for step in graph.steps:
            if isinstance(step, TorchCall):
                self._in_torch.append((len(self._calls), step))
                continue
            self._calls.append(encoding.as_kernel_call(step))
            shared = encoding.is_worth_sharing(step)
            encoding.add_to(self._program, self._calls[-1], self._offsets, shared)
        self._spare: list[Tensor] = [] if sibling is None else sibling._spare
        self._check(image, expected, dict(zip(graph.selections, selections, strict=True)))

    @property
    def kernel_calls(self) -> int:
        return len(self._calls)

    @property
    def constant_bytes(self) -> int:
        """Return the size of the packed weights and the other constants."""
        constants = {
            view.buffer for call in self._calls for view in call.inputs if view and view.is_constant
        }
        return sum(buffer.size * buffer.dtype.itemsize for buffer in constants)

    @property
    def torch_ops(self) -> list[str]:
        """Name the op of each step that runs in PyTorch."""
        return [str(call.op.overloadpacket) for _, call in self._in_torch]

    def __call__(self, pixels: np.ndarray) -> list[np.ndarray]:
        """Return the network's results for uint8 pixels (B, H, W, 3)."""
        if pixels.dtype != np.uint8 or pixels.shape[1:] != (*self.size, 3):
            raise ValueError(f"this plan takes uint8 {self.size} RGB images, not {pixels.shape}")
        pixels, count = np.ascontiguousarray(pixels), len(pixels)
        results = np.empty((count, self._results[0].buffer.size), np.float32)
        threads = torch.get_num_threads()
        block = self._take_block(1 if self._in_torch else min(count, threads))
        if self._in_torch:
            for i in range(count):
                self._run_with_pauses(pixels[i : i + 1], block, results[i : i + 1], {})
        else:
            # Each thread takes whole images, and then they share those that are left over.
            whole = count - count % threads
            for part in (slice(whole), slice(whole, count)):
                self._run(pixels[part], block, results[part], 0, len(self._calls))
        self._spare[:] = [block]
        return self._split(results)

    def _take_block(self, arenas: int) -> Tensor:
        """Return memory for so many arenas, which no other call is using. One block is kept."""
        floats = arenas * self.arena_floats
        try:
            block = self._spare.pop()
        except IndexError:
            block = None
        if block is None or block.numel() < floats:
            block = torch.empty(floats, dtype=torch.float32, device="cpu")
        return block

    def _split(self, results: np.ndarray) -> list[np.ndarray]:
        return [
            results[:, view.offset : view.offset + view.size].reshape(-1, *view.shape[1:]).copy()
            for view in self._results
        ]

    def _run(
        self, pixels: np.ndarray, block: Tensor, results: np.ndarray, first: int, last: int
    ) -> None:
        if len(pixels) > 0 and first < last:
            threads = torch.get_num_threads()
            arenas = min(len(pixels), threads, block.numel() // self.arena_floats)
            self._program.run(
                (pixels.ctypes.data, len(pixels), pixels[0].size),
                (block.data_ptr(), arenas, self.arena_floats),
                (results.ctypes.data, *results.shape),
                *(first, last, threads),
            )

    @torch.inference_mode()
    def _run_with_pauses(
        self, pixels: np.ndarray, block: Tensor, results: np.ndarray, given: dict[Buffer, Tensor]
    ) -> None:
        """Run one image, and pause for PyTorch's ops and to put the `given` values in place."""
        pauses: list[tuple[int, TorchCall | KernelCall]] = [
            (index + 1, call)
            for index, call in enumerate(self._calls if given else [])
            if given.keys() & call.writes()
        ]
        done = 0
        for position, call in sorted([*pauses, *self._in_torch], key=lambda pause: pause[0]):
            self._run(pixels, block, results, done, position)
            done = position
            if isinstance(call, TorchCall):
                args, kwargs = call.bind(
                    [view and self._tensor(view, block) for view in call.inputs]
                )
                for view, result in zip(
                    call.outputs, tree_leaves(call.op(*args, **kwargs)), strict=True
                ):
                    self._tensor(view, block).copy_(result)
            for view in call.outputs:
                if view.buffer in given:
                    _impose(self._tensor(view, block), given[view.buffer])
        self._run(pixels, block, results, done, len(self._calls))
        results[0] = block[: results.shape[1]].numpy()

    def _tensor(self, view: View, block: Tensor) -> Tensor:
        if view.is_constant:
            return view.tensor()
        dtype = view.buffer.dtype
        start = self._offsets[view.buffer] * block.element_size() // dtype.itemsize
        arena = block[: self.arena_floats]
        return arena.view(dtype).as_strided(view.shape, view.strides, start + view.offset)

    @torch.inference_mode()
    def _check(
        self, pixels: np.ndarray, expected: list[Tensor], selections: dict[Buffer, Tensor]
    ) -> None:
        # Rounding may rank near ties the other way, so each top-k takes PyTorch's choice.
        results = np.empty((1, self._results[0].buffer.size), np.float32)
        block = self._take_block(1)
        block[: self.arena_floats].fill_(torch.nan)
        self._run_with_pauses(pixels, block, results, selections)
        self._spare[:] = [block]
        for found, wanted in zip(self._split(results), expected, strict=True):
            _compare(torch.from_numpy(found), wanted)


def _impose(found: Tensor, expected: Tensor) -> None:
    """Compare a top-k's values with PyTorch's, or replace its indices with those."""
    if found.is_floating_point():
        _compare(found, expected.reshape(found.shape))
    else:
        found.copy_(expected.reshape(found.shape))


def _compare(found: Tensor, expected: Tensor) -> None:
    if found.shape != expected.shape:
        raise PlanError("its results' shapes depend on the image")
    finite = expected.isfinite()
    error = (found[finite] - expected[finite]).double().norm()
    if found[~finite].isfinite().any() or not error <= TOLERANCE * expected[finite].double().norm():
        raise PlanError("its plan gives other results than it does")

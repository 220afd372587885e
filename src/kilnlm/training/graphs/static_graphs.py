"""Which way a micro batch runs: replayed as a CUDA graph, compiled, or eagerly."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from kilnlm.config.resolved import ResolvedTrain
from kilnlm.data.sampling.batch import Batch
from kilnlm.kernels import CapturedPass, Compilation, Pass, has_hook
from kilnlm.models.llama import Llama
from kilnlm.models.protocol import LanguageModel, Output, model_arguments
from kilnlm.runtime import notices
from kilnlm.runtime.accelerators import sdpa
from kilnlm.runtime.distributed import World
from kilnlm.runtime.errors import first_line
from kilnlm.training.graphs.static_shapes import static_shapes

_MIN_FILL = 0.5  # of seq_len; shorter rows run faster eagerly and trimmed than compiled and padded


class StaticGraphs:
    """Until `build`, and for any shape that is not among `shapes`, everything runs eagerly."""

    def __init__(self, model: LanguageModel, world: World) -> None:
        self.shapes: list[tuple[int, int]] = []
        """The (sequences, seq_len) of the micro batches that are compiled or captured."""
        self.compile_failure: str | None = None
        """On any rank, once it has been reported."""
        self._model = model
        self._world = world
        self._compilation: Compilation | None = None
        self._captured: CapturedPass | None = None

    @property
    def replays(self) -> bool:
        """Whether the last of `shapes` runs as a CUDA graph."""
        return self._captured is not None

    @property
    def has_unreported_failure(self) -> bool:
        """On this rank."""
        return bool(self._compilation and self._compilation.failure and not self.compile_failure)

    def build(
        self,
        train: ResolvedTrain,
        run_pass: Pass,
        dummy_batch: Callable[[int, int], Batch],
        progress: float,
        steps: int,
    ) -> None:
        """Compile and capture now, so that no step's time holds either. Leaves gradients to be cleared."""
        if train.compile or train.cuda_graphs:
            self.shapes = static_shapes(train, self._world.size, progress, steps)
        if train.compile:
            self._compilation = Compilation(self._model, f"{train.precision} kernels={train.kernels}")
            for shape in self.shapes:
                self.run(run_pass, dummy_batch(*shape), 1.0)
            self.report_compile_failure()
        if train.cuda_graphs:
            self._capture(run_pass, dummy_batch(*self.shapes[-1]))

    def trimmed(self, batch: Batch) -> Batch:
        """Padding is kept where a graph for this shape gains more than the padding costs."""
        shape = batch.inputs.shape
        if shape in self.shapes and (self.replays or batch.lengths.max() > _MIN_FILL * shape[1]):
            return batch
        return batch.trimmed()

    def run(self, run_pass: Pass, batch: Batch, scale: float) -> Output:
        arguments = model_arguments(batch, self._world.device)
        if self._captured and self._may_replay(batch):
            return self._captured(arguments, scale)
        with self._kernels_for(batch):
            return run_pass(arguments, scale)

    def report_compile_failure(self) -> None:
        """On every rank."""
        assert self._compilation is not None
        failures = self._world.all_gather(self._compilation.failure)
        self.compile_failure = next((failure for failure in failures if failure), None)
        if self.compile_failure:
            notices.note(
                f"torch.compile failed, so the run goes on eagerly, which is slower: {self.compile_failure}. "
                "`kilnlm doctor` checks the compiler, and --train.compile false skips it."
            )

    def _may_replay(self, batch: Batch) -> bool:
        """A replay runs no Python, so it would skip a callback's hooks."""
        is_captured_pass = batch.inputs.shape == self.shapes[-1] and self._model.training
        return is_captured_pass and not any(map(has_hook, self._model.modules()))

    def _capture(self, run_pass: Pass, batch: Batch) -> None:
        device = self._world.device
        parameters = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        try:
            with self._kernels_for(batch):
                self._captured = CapturedPass(run_pass, model_arguments(batch, device), parameters, device)
        except RuntimeError as error:  # also for lack of memory, as a graph needs its own
            notices.note(f"Capturing a CUDA graph failed, so the run goes on without: {first_line(error)}.")

    @contextmanager
    def _kernels_for(self, batch: Batch) -> Iterator[None]:
        """Compiled code and cuDNN's attention are built for each new shape, so they serve the static ones alone."""
        is_static = batch.inputs.shape in self.shapes
        # With a mask, which other architectures may bring, cuDNN's gradient can be NaN (pytorch issue 196678).
        suits_cudnn = is_static and batch.documents is None and isinstance(self._model, Llama)
        with ExitStack() as stack:
            if self._compilation and not is_static:
                stack.enter_context(self._compilation.paused())
            if not suits_cudnn:
                stack.enter_context(sdpa.without_cudnn())
            yield

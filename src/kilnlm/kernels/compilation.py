"""`torch.compile`, applied a block at a time (regional compilation), with eager code to fall back on."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch.utils.checkpoint import _StopRecomputationError

from kilnlm.kernels.cpu.library import kernel_cache_folder
from kilnlm.kernels.fused_loss import FusedHeadLoss
from kilnlm.models.llama import Llama
from kilnlm.models.protocol import Documents, LanguageModel
from kilnlm.runtime.devices import is_out_of_memory
from kilnlm.runtime.errors import first_line

# Of one function in one run. Kinds of layer times sequence lengths stay below it; shapes that follow the data do not.
_MAX_GRAPHS = 24
_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


class Compilation:
    """Compiles a model's blocks in place, to static graphs. No module is wrapped, so no name changes.

    Blocks share their code, so one compilation serves them all. `options` go to `torch.compile`.

    `cache_tag` must name what a graph depends on and torch's cache does not look at: the attention kernels that are
    allowed, and in torch 2.11 autocast's dtype.
    """

    def __init__(self, model: LanguageModel, cache_tag: str = "", **options: Any) -> None:
        _keep_cache_between_runs()
        self.failure: str | None = None
        """Why some of the model runs eagerly after all."""
        self._model = model
        self._is_paused = False
        self._failed_methods: set[str] = set()
        self._settings = _compiler_settings(model, cache_tag)

        losses = [(module, "chunk_loss") for module in model.modules() if isinstance(module, FusedHeadLoss)]
        for owner, method in model.compiled_methods() + losses:
            setattr(owner, method, self._compile(method, getattr(owner, method), options))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Run eagerly: a shape that is seen only a few times would not repay its graph."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def _compile(self, method: str, eager: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
        compiled = torch.compile(eager, dynamic=False, **options)
        for setting in self._settings:
            compiled = setting(compiled)

        def dispatch(*args: Any, **kwargs: Any) -> Any:
            # Evaluation and generation come in many shapes, and each would be compiled anew.
            if self._is_paused or not self._model.training or method in self._failed_methods:
                return eager(*args, **kwargs)
            for argument in (*args, *kwargs.values()):
                if isinstance(argument, Documents):
                    # Their number varies. It reaches FlashAttention alone, so the generated kernels stay static.
                    torch._dynamo.maybe_mark_dynamic(argument.offsets, 0)
            try:
                return compiled(*args, **kwargs)
            except _StopRecomputationError:  # how activation checkpointing ends a recomputation early
                raise
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                reason = _describe(error)
            # The call is repeated here and not by the caller, as other ranks may be waiting in a collective.
            result = eager(*args, **kwargs)  # a fault of the model itself is raised again
            # Other methods stay compiled, as activation checkpointing must recompute them as they first ran.
            self._failed_methods.add(method)
            self.failure = self.failure or reason
            return result

        return dispatch


def _describe(error: Exception) -> str:
    if isinstance(error, torch._dynamo.exc.FailOnRecompileLimitHit):
        return f"a block needs more than {_MAX_GRAPHS} graphs (TORCH_LOGS=recompiles shows why)"
    return first_line(getattr(error, "inner_exception", error))  # Dynamo wraps the backend's error


def _compiler_settings(model: LanguageModel, cache_tag: str) -> list[Any]:
    """As decorators, so that they hold on autograd's threads too, and for no other code in this process."""
    from torch._dynamo import config as dynamo_config
    from torch._dynamo.utils import counters
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config

    compiler_config: Any = torch.compiler.config
    # Dynamo keeps the graphs of earlier runs in this process, which a rollback reuses, and counts them too.
    graph_limit = counters["stats"]["unique_graphs"] + _MAX_GRAPHS
    settings = [
        dynamo_config.patch(
            recompile_limit=graph_limit,
            accumulated_recompile_limit=graph_limit + dynamo_config.accumulated_recompile_limit,
            fail_on_recompile_limit_hit=True,
            suppress_errors=False,
            optimize_ddp=False,  # it cuts graphs so that all-reduces can overlap, which they do between blocks
            skip_nnmodule_hook_guards=False,  # else a layer with a hook takes the graph of one without
        ),
        # So a backward graph that does not compile fails in the forward pass, which can still be repeated.
        autograd_config.patch(force_non_lazy_backward_lowering=True),
        # The dropout masks of eager code: a reversible layer must draw the same ones in two different graphs.
        inductor_config.patch(fallback_random=model.recomputes),
        compiler_config.patch(cache_key_tag=compiler_config.cache_key_tag + cache_tag),
    ]
    if not isinstance(model, Llama):  # which has no dropout
        # Else, on CUDA, a recomputed block draws from generators of its own, and a resume repeats its masks.
        settings.append(autograd_config.patch(graphsafe_rng_functionalization=False))
    return settings


def _keep_cache_between_runs() -> None:
    """Inductor's cache, which holds Triton's, goes to the user's cache folder unless they have placed it."""
    # torch writes its default into the variable as soon as anything imports the compiler.
    torchs_default = str(Path(tempfile.gettempdir(), "torchinductor_"))
    if not os.environ.get(_CACHE_VARIABLE, torchs_default).startswith(torchs_default):
        return
    folder = kernel_cache_folder() / "inductor"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        os.environ[_CACHE_VARIABLE] = str(folder)

"""Which kernel SDPA takes."""

import pytest
import torch
import torch.nn.functional as F
from models.tiny_models import documents_of
from running import without_shape
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

import kilnlm
from kilnlm.models.attention import CausalAttention, SlidingWindowAttention
from kilnlm.models.protocol import Documents
from kilnlm.runtime.accelerators import sdpa

CUDNN, FLASH, EFFICIENT = (
    f"_scaled_dot_product_{name}_attention" for name in ("cudnn", "flash", "efficient")
)
KV_LEN = 21
# The module, the number of queries, head_dim, and whether documents are masked. Heads are always grouped.
CASES = {
    "causal": (CausalAttention(), KV_LEN, 16, False),
    "documents": (CausalAttention(), KV_LEN, 16, True),
    "one token after a cache": (CausalAttention(), 1, 16, False),
    "some tokens after a cache": (CausalAttention(), 5, 16, False),
    "window": (SlidingWindowAttention(6), KV_LEN, 16, True),
    "odd head_dim": (CausalAttention(), KV_LEN, 6, False),
    "odd head_dim in a window": (SlidingWindowAttention(6), KV_LEN, 6, False),
}


@torch.no_grad()
def attend(case, device, dtype):
    attention, q_len, head_dim, has_documents = CASES[case]
    qkv = torch.randn(2, KV_LEN, 8, head_dim, generator=torch.Generator().manual_seed(0))
    q, k, v = qkv.to(device, dtype).split([4, 2, 2], 2)
    documents = None
    if has_documents:
        documents = Documents(*(x.to(device) for x in documents_of([[0] * 8 + [1] * (KV_LEN - 8)] * 2)))
    with sdpa.for_any_shape(q.device):
        return attention(q[:, -q_len:], k, v, documents).float().cpu()


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    ("card", "dtype"), [("h100", torch.bfloat16), ("h100", torch.float32), ("t4", torch.float16)]
)
def test_every_kind_of_attention_takes_a_fused_kernel(request, card, dtype, case):
    attended, record = request.getfixturevalue(card).run(attend, case, "cuda", dtype)
    assert record.launches(FLASH, EFFICIENT) == 1
    torch.testing.assert_close(attended, attend(case, "cpu", torch.float32), rtol=0, atol=0.03)


def plain_sdpa():
    x = torch.ones(1, 2, 16, 16, dtype=torch.bfloat16, device="cuda")
    F.scaled_dot_product_attention(x, x, x)


def train_and_use(keys):
    run = kilnlm.train(keys)
    kilnlm.evaluate(run.model, keys["data"], **{"train.precision": "bf16", "eval.max_tokens": 200})
    kilnlm.generate(kilnlm.load(run.model, device="cuda").bfloat16(), "the", max_new_tokens=3)


@pytest.mark.parametrize("model", [{}, {"arch": "hf", "model_type": "mistral", "intermediate_size": 48}])
def test_cudnn_plans_no_shape_that_varies(h100, tiny, model):
    keys = tiny | {"model": model, "train.device": "cuda", "train.steps": 2, "data.layout": "rows"}
    keys |= {"train.seq_len": 200, "train.recompute": True, "log.prompts": ["a"], "log.sample_tokens": 3}
    _, record = h100.run(train_and_use, keys)
    assert record.launches(CUDNN) == 0 < record.launches(FLASH)
    _, afterwards = h100.run(plain_sdpa)
    assert afterwards.launches(CUDNN) == 1


def train_as_if_compiled(keys):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", lambda function, **options: function)
        kilnlm.train(keys | {"train.compile": True, "train.cuda_graphs": False})


@pytest.mark.parametrize(("arch", "takes_cudnn"), [("llama", True), ("pmnet", False)])
def test_cudnn_serves_a_static_shape_without_a_mask(h100, tiny, arch, takes_cudnn):
    keys = {"model.arch": arch, "train.device": "cuda", "train.steps": 1, "eval.max_tokens": 64}
    _, record = h100.run(train_as_if_compiled, tiny | keys)
    assert bool(record.launches(CUDNN)) == takes_cudnn


def attend_without_flash():
    with (
        pytest.MonkeyPatch.context() as patch,
        sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]),
    ):
        patch.setattr("kilnlm.models.attention._BUILD_LACKS_FLASH", True)
        attend("causal", "cuda", torch.bfloat16)


def test_grouped_heads_take_a_fused_kernel_in_a_build_without_flash_attention(h100):
    _, record = h100.run(attend_without_flash)
    assert record.launches(EFFICIENT) == 1


class RefusingWhatMetalGetsWrong(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is F.scaled_dot_product_attention and args[0].is_mps:
            self.calls += 1
            qkv = args[:3]
            if not (torch.is_grad_enabled() and any(x.requires_grad for x in qkv)):
                assert qkv[0].shape[2] == 1 and all(x.is_contiguous() for x in qkv)
        return function(*args, **kwargs or {})


def train_watching_sdpa(keys):
    with RefusingWhatMetalGetsWrong() as watch:
        kilnlm.train(keys)
    return watch.calls


@pytest.mark.parametrize(
    "keys",
    [
        {"model": {"arch": "bit", "d_model": 16, "num_layers": 2, "dropout": 0.1}, "tokenizer": "bits"},
        {"model": {"arch": "hf", "model_type": "gpt2", "n_embd": 16, "n_layer": 1, "n_head": 2}},
    ],
    ids=["reversible", "hf"],
)
def test_a_mac_takes_its_inference_kernels_only_to_decode(mac, tiny, keys):
    short = {"train.steps": 1, "log.prompts": ["a"], "log.sample_tokens": 1, "eval.max_tokens": 64}
    calls, _ = mac.run(
        train_watching_sdpa,
        without_shape(tiny) | keys | short | {"train.device": "mps", "train.precision": "bf16"},
    )
    assert calls


@pytest.mark.parametrize("case", CASES)
def test_a_mac_attends_as_a_cpu(mac, case):
    attended, _ = mac.run(attend, case, "mps", torch.float32)
    torch.testing.assert_close(attended, attend(case, "cpu", torch.float32))


def bytes_left_by_attention_under_autocast():
    x = torch.ones(1, 2, 16, 16, device="mps")  # float32, as after the RoPE of transformers' models
    with torch.no_grad(), torch.autocast("mps", torch.bfloat16):
        before = torch.mps.current_allocated_memory()
        sdpa.attend(x, x, x, is_causal=True)
        return torch.mps.current_allocated_memory() - before


def test_an_evaluation_on_a_mac_keeps_no_queries(mac):
    assert mac.run(bytes_left_by_attention_under_autocast)[0] == 0

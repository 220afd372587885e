from itertools import pairwise

import torch
from models.tiny_models import documents_of, random_ids, tiny_model

from kilnlm.kernels import apply_kernels


def test_documents_reach_the_varlen_kernel_as_it_expects_them(monkeypatch):
    """torch has the kernel for CUDA alone, so its definition stands in for it."""
    calls = []

    def varlen_attn(q, k, v, cu_seq_q, cu_seq_k, max_q, max_k, *, window_size):
        calls.append(window_size)
        assert q.shape == k.shape == v.shape and cu_seq_q.equal(cu_seq_k)
        assert cu_seq_q.diff().max() <= min(max_q, max_k)
        results = []
        for start, end in pairwise(cu_seq_q.tolist()):
            document = [x[start:end].transpose(0, 1) for x in (q, k, v)]
            results.append(torch.nn.functional.scaled_dot_product_attention(*document, is_causal=True))
        return torch.cat(results, 1).transpose(0, 1).contiguous()

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", varlen_attn)
    monkeypatch.setattr("kilnlm.kernels.varlen_attention.supports_flash_attention", lambda q: True)
    monkeypatch.setattr("kilnlm.kernels.cpu.library.load_library", lambda: None)
    model = tiny_model()
    ids = random_ids(model, 3, 30)
    documents = documents_of((ids < 5).cumsum(1))
    plain = model(ids, documents=documents).logits
    apply_kernels(model)
    torch.testing.assert_close(model(ids, documents=documents).logits, plain, rtol=0, atol=1e-4)
    assert calls == [(-1, 0)] * 2

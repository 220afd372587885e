"""Pretrain causal language models from scratch."""

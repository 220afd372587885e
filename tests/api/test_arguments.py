import pytest

from kilnlm import UserError
from kilnlm.api.arguments import merge_config
from kilnlm.cli.options import parse_options


def test_the_published_flags_of_nanomind():
    words = (
        "--data_path d --out_dir o --seq_len 8 --num_workers 2 "
        "--tokenizer_name n --tokenizer_dir t --vocab_size_override 99 "
        "--hidden_size 40 --n_layers 3 --n_heads 4 --n_kv_heads 2 --rope_theta 5 --max_position_embeddings 16 "
        "--global_batch_size 6 --micro_batch_size 3 --lr 0.1 --weight_decay 0.2 --warmup_steps 7 --max_steps 9 "
        "--save_every 4 --clip_grad 2 --bf16 --seed 1"
    )
    config = merge_config("nanomind", parse_options(words.split()))
    model, train, optim = config.model.own, config.train, config.optim
    assert (config.data.train[0].path, config.out, config.tokenizer, config.data.workers, config.seed) == (
        "d",
        "o",
        "t",
        2,
        1,
    )
    assert [
        model[key] for key in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
    ] == [99, 40, 3, 4]
    assert [model[key] for key in ("num_key_value_heads", "rope_theta", "max_position_embeddings")] == [
        2,
        5,
        16,
    ]
    assert (
        train.seq_len,
        train.batch_size,
        train.micro_batch_size,
        train.steps,
        config.checkpoint.every,
    ) == (8, 6, 3, 9, 4)
    assert (optim.lr, optim.weight_decay, optim.warmup_steps, optim.clip) == (0.1, 0.2, 7, 2)
    assert merge_config("nanomind", {"model_name": "a/b"}).model.model_dump(exclude_unset=True) == {
        "init_from": "a/b"
    }
    with pytest.raises(UserError, match="Unknown key"):
        merge_config("arc-100m", {"n_layers": 2})

from kilnlm.cli.eval_summary import describe_scores, describe_task


def score(loss, bits_per_byte=None):
    return {"loss": loss, "perplexity": 7.389, "bits_per_byte": bits_per_byte, "tokens": 1200}


def test_several_sources_get_a_line_each():
    result = score(2.0) | {"sources": {"a": score(1.0, 0.5), "b": score(3.0)}}
    assert describe_scores(result).splitlines() == [
        "a: loss 1.0000  perplexity 7.39  bits per byte 0.5000  tokens 1,200",
        "b: loss 3.0000  perplexity 7.39  tokens 1,200",
        "all: loss 2.0000  perplexity 7.39  tokens 1,200",
    ]


def test_distances_are_grouped_by_powers_of_two():
    by_distance = {str(n): {"accuracy": n / 10, "exact_match": n / 100} for n in (2, 3, 4, 7)}
    recall = {"by_distance": by_distance, "accuracy": 0.4, "exact_match": 0.04}
    _, _, *rows = describe_scores(score(2.0) | {"sources": {"a": score(2.0)}} | recall).splitlines()
    assert [" ".join(row.split()) for row in rows] == [
        "2 to 3 0.250 0.025",
        "4 to 7 0.550 0.055",
        "all 0.400 0.040",
    ]


def test_a_task_shows_its_numeric_metrics():
    assert describe_task("piqa", {"alias": "PIQA", "acc": 0.51234, "stderr": "N/A"}) == "piqa: acc 0.5123"

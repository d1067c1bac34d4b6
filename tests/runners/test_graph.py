import pytest

from tests.tiny import VOCAB, build_model, compile_model, compiled, make_prompts, run


@pytest.mark.parametrize("backend", ["eager", "cpu"])
def test_a_short_prompt_in_a_long_cache_costs_little(backend):
    model = build_model(max_position_embeddings=4096)
    ours = compile_model(model, backend, sequence_length=4096, batch_size=2)
    options = {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.2, "output_logprobs": True}
    one, many = (run(ours, make_prompts(100, 100), max_new_tokens=n, **options).stats for n in (1, 11))
    assert one.prefill_positions <= 2 * 128
    assert (many.graph_calls - one.graph_calls, many.host_sampled_steps) == (10, 0)
    moved = many.bytes_to_host + many.bytes_to_device - one.bytes_to_host - one.bytes_to_device
    assert 0 < moved / 10 / 2 < 1024


def test_host_sampling_fetches_the_logits():
    stats = run(compiled(on_device_sampling=False), make_prompts(5), max_new_tokens=6).stats
    assert (stats.graph_calls, stats.host_sampled_steps, stats.bytes_to_host) == (6, 6, 6 * VOCAB * 4)
    assert stats.generated_tokens == 6
    assert 0 < stats.graph_seconds < stats.prefill_seconds + stats.decode_seconds < stats.total_seconds


def test_calls_use_the_smallest_bucket(monkeypatch):
    model = compile_model(build_model(), prefill_buckets=[4, 8], cache_buckets=[16, 32], batch_buckets=[1, 2])
    backend, names = model._runner.backend, []
    monkeypatch.setattr(backend, "run", lambda shape, x, call=backend.run: names.append(shape.name) or call(shape, x))
    run(model, make_prompts(15, 3), max_new_tokens=3)
    assert names == [*["prefill_b1_w8_c16"] * 2, "prefill_b1_w4_c16", "decode_b2_w1_c16", "decode_b2_w1_c32"]

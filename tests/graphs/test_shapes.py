import pytest
from hypothesis import given
from hypothesis import strategies as st

from nxd_generation import NxDNeuronConfig
from nxd_generation.graphs.shapes import GraphTable, few_buckets, fine_buckets, plan_graphs


def plan(buckets=few_buckets, **fields):
    config = NxDNeuronConfig(**fields)
    return plan_graphs(config, buckets(config))


@pytest.mark.parametrize("length", [2, 128, 1000, 4096, 32768, 131072])
def test_neuron_gets_one_batch_bucket_and_at_most_eight_graphs(length):
    shapes = plan(sequence_length=length, batch_size=32)
    assert len(shapes) <= 8
    assert {shape.batch for shape in shapes if shape.kind == "decode"} == {32}


@given(st.sampled_from([few_buckets, fine_buckets]), st.integers(2, 5000), st.data())
def test_chunks_cover_any_span_once(buckets, length, data):
    table = GraphTable(plan(buckets, sequence_length=length))
    stop = data.draw(st.integers(1, length))
    start = data.draw(st.integers(0, stop - 1))
    while start < stop:
        shape, count = table.next_chunk("prefill", start, stop)
        start += count
        assert 1 <= count <= shape.width and start <= shape.context
    assert start == stop


def test_given_buckets_are_completed_with_the_full_size():
    shapes = plan(sequence_length=100, batch_size=3, prefill_buckets=[10], cache_buckets=[20], batch_buckets=[1])
    assert [shape.name for shape in sorted(shapes)] == [
        "copy_b1_w1_c100",
        *("decode_b1_w1_c20", "decode_b1_w1_c100", "decode_b3_w1_c20", "decode_b3_w1_c100"),
        *("prefill_b1_w10_c20", "prefill_b1_w10_c100"),
    ]


@pytest.mark.parametrize("field", ["prefill_chunk_size", "max_context_length"])
def test_the_widest_prefill_graph_can_be_capped(field):
    assert max(shape.width for shape in plan(sequence_length=4096, **{field: 200})) == 200


def test_an_unplanned_shape_raises():
    with pytest.raises(ValueError, match="No decode graph was compiled for 2 rows"):
        GraphTable(plan()).find("decode", 2, 1, 10)


@pytest.mark.parametrize("length", [4096, 32768])
@pytest.mark.parametrize(("is_fused", "first"), [(False, "decode"), (True, "fused")])
def test_speculation_brings_it_to_twelve_at_most(length, is_fused, first):
    config = NxDNeuronConfig(sequence_length=length, batch_size=32, speculation_length=5)
    shapes = plan_graphs(config, few_buckets(config), is_fused)
    assert len(shapes) <= 12 and shapes[0].kind == first

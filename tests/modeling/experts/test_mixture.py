import functools

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig

from nxd_generation import NeuronModelForCausalLM
from nxd_generation.backends.distributed import GlooOps
from nxd_generation.backends.xla.hlo import parse_hlo
from nxd_generation.backends.xla.rules import apply_rules
from nxd_generation.modeling.experts import Mixture
from nxd_generation.modeling.experts.forms import AllExperts, Blockwise, Gathered, choose_form
from nxd_generation.ops import ChipOps, Ops
from tests.drafts import NO_GATE
from tests.modeling.experts import cases
from tests.modeling.experts.cases import (
    FAMILIES,
    FORMS,
    assert_close,
    crowded_states,
    expected,
    hidden_states,
    load_mixture,
    output,
    use_form,
)
from tests.modeling.test_families import PROMPTS
from tests.modeling.test_quantization import rounded
from tests.tiny import answers, compile_as_for_a_chip, compile_model, make_prompts, reference, run, tiny_model

many_experts = functools.cache(cases.many_experts)
each_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(params=FORMS)
def form(request, monkeypatch):
    use_form(monkeypatch, request.param)
    return request.param


@each_family
@pytest.mark.parametrize("states", [hidden_states, crowded_states])
def test_each_form_equals_transformers(family, states, form):
    model, x = many_experts(family), states(3, 11)
    mixture = load_mixture(model)
    choices = mixture.router(x).topk(2).indices.unique()
    assert (len(choices) == 2) == (states is crowded_states)
    assert_close(output(mixture, x), expected(model, x))


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [("qwen3_moe", "shared_expert_intermediate_size", 0), ("mixtral", "norm_topk_prob", False)],
)
def test_another_familys_field_in_a_config_changes_nothing(family, field, value):
    model, x = many_experts(family, **{field: value}), hidden_states(1, 3)
    assert_close(output(load_mixture(model), x), expected(model, x))


@each_family
@pytest.mark.parametrize("ops", [Ops, GlooOps])
@pytest.mark.parametrize("int8", [False, True])
def test_the_ranks_add_up_though_the_degree_does_not_divide_an_expert(family, ops, int8, monkeypatch):
    use_form(monkeypatch, Blockwise)
    model, x = many_experts(family), crowded_states(1, 9)
    shares = []

    class Summing(ops):
        def all_reduce(self, x):
            shares.append(x)
            return sum(shares)

    outputs = [output(load_mixture(model, Summing(7), rank, int8), x) for rank in range(7)]
    assert len(shares) == 7
    assert_close(outputs[-1], expected(rounded(model) if int8 else model, x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_each_form_takes_int8_weights(dtype, form):
    model, x = many_experts("gpt_oss"), crowded_states(1, 9)
    wanted = expected(rounded(model), x)
    ours = output(load_mixture(model, int8=True, dtype=dtype), x.to(dtype))
    assert ours.dtype == dtype
    assert (ours - wanted).abs().max() < 20 * torch.finfo(dtype).eps * wanted.abs().max()


class WildTopK(Ops):
    """Gives a row of NaNs ids that repeat, as a chip's may once they are brought into range."""

    def topk(self, x, k):
        values, ids = super().topk(x, k)
        return values, ChipOps.in_range(torch.where(values.isnan(), 2**32 - 1, ids), x)


@each_family
@pytest.mark.parametrize("junk", [float("nan"), float("inf"), 1e30])
def test_junk_in_an_idle_row_disturbs_no_other(family, junk, form):
    mixture, x = load_mixture(many_experts(family), WildTopK()), hidden_states(3, 11)
    clean = output(mixture, x)[1]
    x[[0, 2]] = junk
    assert_close(output(mixture, x)[1], clean)


def test_a_long_chunk_a_draft_step_and_its_verification_each_take_their_form(monkeypatch):
    forms = []
    use_form(monkeypatch, lambda *sizes: forms.append(choose_form(*sizes)) or forms[-1])
    model, prompts = many_experts("gpt_oss"), make_prompts(400, 3)
    shapes = {"batch_size": 2, "sequence_length": 512, "prefill_buckets": [512], "speculation_length": 4}
    ours = compile_as_for_a_chip(model, many_experts("mixtral"), **shapes)
    drafted = run(ours, prompts, max_new_tokens=6, **NO_GATE)
    assert drafted.answers == reference(model, prompts, max_new_tokens=6)
    assert drafted.stats.drafted_tokens > drafted.stats.accepted_tokens
    assert {(form.tokens, type(form)) for form in forms} >= {(512, Blockwise), (2, Gathered), (8, AllExperts)}


@each_family
def test_int8_is_saved_under_the_checkpoints_names_and_loads_into_stacks(family, tmp_path, monkeypatch):
    model = compile_model(tiny_model(family), quantization="int8")
    model.save_pretrained(tmp_path)
    name, shape = {
        "mixtral": ("block_sparse_moe.experts.3.w2.weight", (48,)),
        "qwen3_moe": ("mlp.experts.4.up_proj.weight", (20,)),
        "gpt_oss": ("mlp.experts.gate_up_proj", (4, 72)),
    }[family]
    saved = load_file(tmp_path / "model.safetensors")
    assert saved[f"model.layers.1.{name}_int8"].dtype == torch.int8
    assert saved[f"model.layers.1.{name}_scale"].shape == shape
    wanted = answers(model, PROMPTS, max_new_tokens=4)
    monkeypatch.setattr(GlooOps, "can_branch", False)
    loaded = NeuronModelForCausalLM.from_pretrained(tmp_path, backend="eager")
    assert answers(loaded, PROMPTS, max_new_tokens=4) == wanted


@each_family
def test_eager_shares_the_experts_of_a_model_in_memory(family):
    theirs = {weight.untyped_storage().data_ptr() for weight in tiny_model(family).parameters()}
    ours = compile_model(tiny_model(family)).engine.runner.backend.model.target.model.model.layers
    assert {weight.untyped_storage().data_ptr() for weight in ours.parameters()} <= theirs


def test_qwen3_30b_reads_and_multiplies_little_more_than_it_needs():
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
    mixture = Mixture(Ops(), "", AutoConfig.for_model("qwen3_moe", **sizes), rank=0)
    expert, router = 3 * 2048 * 768, 128 * 2048
    read = {tokens: mixture.bytes_read(tokens, torch.bfloat16) // 2 - router for tokens in (1, 5, 128, 512)}
    assert read == {1: 8 * expert, 5: 40 * expert, 128: 128 * expert, 512: 191 * expert}
    needed = {tokens: mixture.active_bytes(tokens, torch.bfloat16) // 2 - router for tokens in (1, 512)}
    assert needed == {1: 8 * expert, 512: 128 * expert}
    for tokens, allowance in ((1, 1.01), (512, 3)):
        with FlopCounterMode(display=False) as counter:
            mixture(torch.empty(1, tokens, 2048, device="meta"))
        assert 1 <= counter.get_total_flops() / (2 * tokens * 8 * expert) <= allowance


class Outputs(torch.nn.ModuleList):
    def forward(self, x):
        return [output(mixture, x) for mixture in self]


@pytest.mark.xla
def test_each_form_is_right_in_neurons_tracing_mode(form):
    from nxd_generation.backends.xla.runtime import device, trace

    qwen, gpt_oss = many_experts("qwen3_moe"), many_experts("gpt_oss")
    x = torch.cat([torch.full((1, 11, 48), float("nan")), hidden_states(1, 11), crowded_states(2, 11)])
    mixtures = Outputs([load_mixture(qwen), load_mixture(gpt_oss, int8=True)]).to(device())
    results, _ = trace(mixtures, functools.partial(mixtures, x.to(device())))
    for ours, model in zip(results, (qwen, rounded(gpt_oss)), strict=True):
        assert_close(ours.cpu()[1:], expected(model, x[1:]))


@pytest.mark.xla
@each_family
def test_each_form_breaks_no_rule_and_is_no_larger_with_more_experts(family, form):
    from nxd_generation.backends.xla.lowering import LoweringOps, lower, use_placeholders

    sizes = []
    for count in (12, 24):
        mixtures = Outputs([load_mixture(many_experts(family, count), LoweringOps(2), 0, True, torch.bfloat16)])
        use_placeholders(mixtures)
        instructions = parse_hlo(lower(mixtures, [hidden_states(1, 33).bfloat16()]))
        assert [str(finding) for finding in apply_rules(instructions)] == []
        sizes.append(len(instructions))
    assert sizes[0] == sizes[1]


@pytest.mark.xla
def test_every_form_is_fingerprinted_saved_and_run_at_degree_2_on_the_stand_in(machine, tmp_path):
    machine.install_sdk().plug_in()
    model, prompts = many_experts("gpt_oss"), make_prompts(400, 3)
    shapes = {"batch_size": 2, "sequence_length": 512, "prefill_buckets": [8, 512], "on_device_sampling": False}
    compile_model(model, "neuron", tp_degree=2, quantization="int8", **shapes).save_pretrained(tmp_path / "saved")
    loaded = NeuronModelForCausalLM.from_pretrained(tmp_path / "saved", backend="neuron")
    assert answers(loaded, prompts, max_new_tokens=5) == reference(rounded(model), prompts, max_new_tokens=5)

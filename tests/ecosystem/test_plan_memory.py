"""plan_memory, against what torch's allocator hands out in real training steps."""

import copy
import functools
import gc
import itertools
import math

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import halfstep
from halfstep.integrations.planning import plan as planning
from halfstep.integrations.planning.chunked_loss import chunked_loss
from halfstep.integrations.planning.sizes import parse_size


class Tied(nn.Module):
    def __init__(self, checkpointed=False):
        super().__init__()
        self.embedding, self.head = nn.Embedding(4096, 256), nn.Linear(256, 4096, bias=False)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)) for _ in range(6)
        )
        self.head.weight, self.checkpointed = self.embedding.weight, checkpointed

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = hidden + (checkpoint(layer, hidden, use_reentrant=False) if self.checkpointed else layer(hidden))
        return nn.functional.cross_entropy(self.head(hidden).float(), tokens)


def loss_on(count):
    tokens = torch.arange(count) % 4096
    return lambda model: model(tokens)


def plan_of(model=None, loss=loss_on(8), **keywords):  # noqa: B008
    with torch.device("meta"):
        model = Tied() if model is None else model
    return halfstep.plan_memory(model, loss, **{"memory": "1GB", "reserve": 0, **keywords})


def on_device(plan):
    return [row for row in plan if not row.host_bytes]


def allocated_peak(model, loss, options, batches):
    def train(model, steps):
        optimizer = halfstep.AdamW(model.parameters(), max_grad_norm=1.0, backend="fused", **options)
        for _ in range(steps):
            for _ in range(batches):
                loss(model).backward()
            optimizer.step()
            optimizer.zero_grad()

    train(copy.deepcopy(model), steps=1)  # the kernels' self-check allocates too
    model = copy.deepcopy(model)
    gc.collect()
    with torch.profiler.profile(profile_memory=True) as profile:
        train(model, steps=2)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes)) + sum(param.nbytes for param in model.parameters())


def check_against_training(model, loss, positions):
    halfstep.cast_model(model, keep_low_bits=False)
    for position, batches in positions:
        row = on_device(plan_of(model, loss, accumulate=batches > 1))[position]
        assert row.device_bytes == pytest.approx(allocated_peak(model, loss, row.options, batches), rel=0.1), row


@pytest.mark.parametrize("position", [0, -1])
def test_the_plan_is_the_peak_of_training(position):
    check_against_training(Tied(), loss_on(64), [(position, 1)])


@pytest.mark.integration
@pytest.mark.parametrize("kind", ["Llama", "Mixtral", "ResNet"])
def test_the_plan_is_the_peak_of_real_architectures(kind):
    import transformers

    if kind == "ResNet":
        config = transformers.ResNetConfig(depths=[1, 1, 1], hidden_sizes=[128, 256, 1024])
        model, images = transformers.ResNetModel(config), torch.randn(4, 3, 128, 128).bfloat16()

        def loss(model):
            return model(images).pooler_output.float().square().mean()
    else:
        sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "vocab_size": 4096}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        config = getattr(transformers, f"{kind}Config")(**sizes, **heads, tie_word_embeddings=kind == "Llama")
        model, tokens = transformers.AutoModelForCausalLM.from_config(config), torch.arange(128).view(2, 64)

        def loss(model):
            return model(tokens, labels=tokens, use_cache=False).loss

    check_against_training(model, loss, [(0, 1), (-1, 1), (-1, 2)])


def test_the_model_is_left_alone_and_nothing_is_allocated():
    model = Tied()
    before, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    plan = plan_of(model, lambda model: model(torch.zeros(10**10, dtype=torch.long)))
    assert plan[0].parts["activations"] > 10**14
    assert plan[0].parts["weights"] == 2 * sum(param.numel() for param in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(param.grad is None for param in model.parameters()) and torch.equal(random, torch.get_rng_state())


@pytest.mark.filterwarnings("error::UserWarning")
def test_inputs_may_be_on_the_meta_device_too():
    tokens, expected = torch.arange(8, device="meta"), plan_of()[0].device_bytes
    for loss in (lambda model: model(tokens), lambda model: model(torch.arange(8, device="meta"))):
        assert plan_of(loss=loss)[0].device_bytes == pytest.approx(expected, abs=1000)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_weight_that_a_hook_computes_is_no_obstacle():
    plan = plan_of(nn.utils.weight_norm(nn.Linear(64, 64)), lambda model: model(torch.zeros(64).bfloat16()).sum())
    assert "not counted" not in str(plan) and plan[0].parts["weights"] == 2 * 66 * 64


def test_a_loss_that_reaches_past_its_argument_is_refused():
    model = Tied()
    with pytest.raises(halfstep.ConfigError, match="Use only its argument"):
        plan_of(model, lambda _: model(torch.arange(8)))
    assert all(param.grad is None for param in model.parameters())


def test_the_rows_go_from_exact_to_small_and_the_best_is_the_first_that_fits():
    rows = on_device(plan_of())
    sizes = [row.device_bytes for row in rows]
    assert rows[0].options == {} and rows[-1].options["second_moment"] == "factored"
    assert sizes == sorted(set(sizes), reverse=True)
    assert plan_of(memory=sizes[2]).best.options == rows[2].options
    assert plan_of(memory=sizes[2], reserve="1kB").best.options == rows[3].options


def test_accumulating_never_releases_and_offers_an_exact_sum():
    modes = [row.options.get("gradients") for row in plan_of(accumulate=True)]
    assert "release" not in modes and "int8" in modes
    assert (modes[0] == "fp32") == hasattr(torch.Tensor, "grad_dtype")


def test_checkpointing_and_frozen_weights_count():
    with torch.device("meta"):
        plain, checkpointed, frozen = Tied(), Tied(checkpointed=True), Tied()
    frozen.layers.requires_grad_(False)
    whole, recomputed, partial = (plan_of(model, loss_on(4096))[0].parts for model in (plain, checkpointed, frozen))
    assert whole["activations"] - recomputed["activations"] == pytest.approx(6 * 2 * 4096 * 1024 * 2, rel=0.05)
    assert partial["weights"] == whole["weights"]
    assert partial["state"] == pytest.approx(10 * 4096 * 256, rel=0.001)


def test_offloaded_state_counts_against_the_host():
    plan = plan_of(host_memory="20MB")
    offloaded = [row for row in plan if row.options.get("offload")]
    assert offloaded[0].host_bytes + offloaded[0].parts["state"] == pytest.approx(plan[0].parts["state"], rel=0.001)
    assert [row.fits for row in offloaded] == [False, False, True]


def test_ranks_share_the_state_but_not_the_activations():
    one, four = (plan_of(loss=loss_on(4096), ranks=ranks)[0].parts for ranks in (1, 4))
    assert (four["state"], four["weights"]) == (one["state"] // 4, one["weights"] // 4)
    assert four["activations"] == one["activations"] and four["gathered"] > one["gathered"] == 0


@pytest.mark.parametrize("name", halfstep.optimizers.OPTIMIZERS.names())
def test_every_row_builds_its_optimizer(name):
    if not issubclass(halfstep.optimizers.OPTIMIZERS[name].cls, halfstep.FusedOptimizer):
        pytest.skip("only fused optimizers keep an account")
    with torch.device("meta"):
        model = nn.Linear(256, 256, bias=False).bfloat16()
    plan = plan_of(model, lambda model: model.weight.sum(), optimizer=name)
    assert len({str(row.options) for row in plan}) == len(plan) > 2
    for row in on_device(plan):
        optimizer = halfstep.build_optimizer(name, model.parameters(), lr=0.1, **row.options)
        assert optimizer.memory_use().state == row.parts["state"]


def test_options_reach_every_row():
    assert not any("moments" in row.options for row in plan_of(optimizer="sgd"))
    plan = plan_of(optimizer="sgd", momentum=0.9)
    assert all(row.options["momentum"] == 0.9 for row in plan) and plan[1].options["moments"] == "fp16"
    assert plan_of(optimizer="muon")[3].device_bytes > plan_of(optimizer="lion")[3].device_bytes


def test_a_model_that_needs_real_values_is_planned_without_activations():
    with pytest.warns(UserWarning, match="Activations are not counted, because the model did not run on fake"):
        plan = plan_of(loss=lambda model: model.head.weight.sum() if model.head.weight.sum() > 0 else None)
    assert "Activations are not counted" in str(plan)
    assert [row.device_bytes for row in plan] == pytest.approx([row.device_bytes for row in plan_of()], rel=0.05)


def test_if_nothing_fits_it_says_by_how_much_and_what_would():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(4096, 4096, bias=False) for _ in range(200)))
    plan = plan_of(
        model, lambda model: model(torch.zeros(1, 4096).bfloat16()).sum(), memory="4GB", host_memory="10.4GB"
    )
    excess = (min(row.device_bytes for row in plan if not row.stream_weights) - 4e9) / 1e9
    assert plan.best is None and f"{excess:.1f} GB too much" in str(plan) and "It would fit on 2 such GPUs" in str(plan)
    assert f"if each GPU had {math.ceil(plan[-1].host_bytes / 1e9)} GB on the host" in str(plan)


def test_the_host_is_this_machine_unless_it_is_given_and_its_gpus_share_it(monkeypatch):
    need = plan_of()[-1].host_bytes
    monkeypatch.setattr(planning, "total_host_bytes", lambda: need)
    plan = plan_of()
    assert plan[-1].fits and not plan[-2].fits and "assumed to be this machine's" in str(plan)
    assert not plan_of(ranks=2)[-2].fits
    assert "assumed" not in str(plan_of(host_memory="1GB"))


@pytest.mark.integration
def test_the_chunked_loss_takes_the_memory_of_trls():
    kernels = pytest.importorskip("trl.kernels.chunked_logprob")

    def trls(hidden, weight):
        targets = torch.zeros(len(hidden), dtype=torch.long)
        return kernels.ChunkedLogProbFunction.apply(hidden.clone(), weight, None, targets, 1.0, 32768)[0].sum()

    def peak(loss, tokens):
        hidden = functools.partial(torch.zeros, tokens, 4096, dtype=torch.bfloat16, requires_grad=True)
        return plan_of(nn.Linear(4096, 151936, False, "meta"), lambda m: loss(hidden(), m.weight))[-1].device_bytes

    for tokens in 1024, 8192:
        assert peak(chunked_loss, tokens) == pytest.approx(peak(trls, tokens), rel=0.03)


def test_sizes_as_people_type_them():
    sizes = {"24GB": 24e9, "24g": 24e9, " 24 gb ": 24e9, "24 GiB": 24 << 30, "24Gi": 24 << 30, "24564MiB": 24564 << 20}
    for text, size in {**sizes, "24\u00a0GB": 24e9, ".5T": 5e11, 24_000_000_000: 24e9}.items():
        assert parse_size(text, "memory") == size
    for bad in "24", 24, "24,5GB", "-1GB", "GB", "", "24 GBs", float("nan"), True, "9" * 400 + "GB":
        with pytest.raises(halfstep.ConfigError, match="with a unit"):
            parse_size(bad, "memory")


@pytest.mark.parametrize(
    "keywords, message",
    [
        ({"ranks": 0}, "ranks must be"),
        ({"optimizer": "adamm"}, "Did you mean"),
        ({"momentz": "int8"}, "Did you mean 'moments'"),
        ({"accumulate": True, "gradients": "release"}, "cannot accumulate"),
        ({"model": nn.Linear(2, 2).requires_grad_(False)}, "no parameter to train"),
        ({"model": nn.LazyLinear(2)}, "no shape yet"),
    ],
)
def test_bad_requests_name_their_cause(keywords, message):
    with pytest.raises(halfstep.ConfigError, match=message):
        plan_of(**keywords)

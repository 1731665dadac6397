"""Options as people type them, and the registry."""

import inspect
import io
from dataclasses import dataclass

import jsonargparse
import pytest
import torch
from omegaconf import OmegaConf

import halfstep
from halfstep.optimizers import OPTIMIZERS, registration
from halfstep.optimizers.common.keywords import OPTION_DEFAULTS
from halfstep.optimizers.fairseq_adam import FairseqAdamConfig
from halfstep.registry import Registry
from reference import noise, take_steps

CLASSES = list(dict.fromkeys(OPTIMIZERS[name].cls for name in OPTIMIZERS.names()))


def params(dtype=torch.float32):
    return [noise(4, 0, dtype).requires_grad_()]


@pytest.mark.parametrize("betas", ["(0, 0.98)", " [0.0,0.98] ", "0, .98", [0, 0.98], OmegaConf.create([0, 0.98])])
def test_betas_and_lr_are_parsed_into_plain_values(betas):
    config = OmegaConf.create({"_name": "adam", "lr": "1e-2", "adam_betas": betas, "adam_eps": "1e-6"})
    direct = halfstep.AdamW([{"params": params(), "betas": betas, "lr": "1e-2"}], betas=betas, eps="1e-6")
    for optimizer in halfstep.build_optimizer(config, params()), direct:
        file = io.BytesIO()
        torch.save(optimizer.state_dict(), file)
        group = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["param_groups"][0]
        assert (group["lr"], group["betas"], group["eps"]) == (0.01, (0.0, 0.98), 1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_tensor_lr_stays_a_tensor_and_is_read_at_each_step(dtype, backend):
    param, lr = backend.param([0.0]), backend.tensor(0.5, dtype)
    optimizer = halfstep.AdamW([param], lr=lr, weight_decay=0, backend=backend.option)
    param.grad = backend.tensor([1.0])
    optimizer.step()
    lr.fill_(0.25)
    optimizer.step()
    assert param.item() == pytest.approx(-0.75) and optimizer.param_groups[0]["lr"] is lr
    optimizer.load_state_dict(halfstep.AdamW(params(), lr=0.125).state_dict())
    assert optimizer.param_groups[0]["lr"] is lr and lr == 0.125


def test_tensor_betas_are_read_at_each_step_and_survive_loading(backend):
    param, beta = backend.param([1.0]), torch.tensor(0.9)
    optimizer = halfstep.AdamW([param], betas=(beta, torch.tensor(0.99)), backend=backend.option)
    beta.fill_(0.5)
    param.grad = backend.tensor([1.0])
    optimizer.step()
    assert optimizer.state[param]["exp_avg"].item() == 0.5
    optimizer.load_state_dict(halfstep.AdamW(params(), betas=(0.25, 0.5)).state_dict())
    assert optimizer.param_groups[0]["betas"][0] is beta and beta == 0.25


def test_an_lr_that_misses_zero_by_a_rounding_error_steps_saves_and_loads():
    optimizer, fresh = halfstep.AdamW(params()), halfstep.AdamW(params())
    optimizer.param_groups[0]["lr"] = -1e-20
    take_steps(optimizer, (1,))
    fresh.load_state_dict(optimizer.state_dict())
    assert fresh.param_groups[0]["lr"] == -1e-20


@pytest.mark.parametrize("cls", CLASSES)
def test_every_option_is_a_typed_and_described_keyword(cls):
    parameters = inspect.signature(cls).parameters
    for name in OPTION_DEFAULTS:
        assert parameters[name].annotation is not inspect.Parameter.empty and f"{name}: " in cls.__doc__
    options = {"moments": "int8", "weights": "kahan", "rounding": "nearest", "backend": "portable", "seed": 3}
    matrices = [torch.zeros(2, 2, requires_grad=True)]
    optimizer = cls(matrices, max_grad_norm=2.0, **options)
    assert options.items() <= optimizer.defaults.items() and optimizer.max_grad_norm == 2.0
    with pytest.raises(TypeError, match="Did you mean 'moments'"):
        cls(matrices, momnets="int8")


class PassesOptionsOn(halfstep.FusedOptimizer):
    def __init__(self, params, lr: float = 0.1, **options):
        super().__init__(params, {"lr": lr, "moments": "bf16", "max_grad_norm": 1.0}, **options)

    def rule(self, group):
        return halfstep.Rule((), (), lambda h, step, weight, grad, moments: -h.lr * grad)


def test_a_subclass_may_pass_options_on_and_change_their_defaults():
    assert PassesOptionsOn(params()).defaults["moments"] == "bf16"
    optimizer = PassesOptionsOn(params(), moments="fp32", max_grad_norm=None)
    assert optimizer.defaults["moments"] == "fp32" and optimizer.max_grad_norm is None


@pytest.mark.parametrize("cls", [*CLASSES, PassesOptionsOn])
def test_lightnings_parser_sees_the_options(cls):
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_subclass_arguments(torch.optim.Optimizer, "optimizer", skip={"params"})
    typed = [f"--optimizer={cls.__module__}.{cls.__name__}", "--optimizer.moments=int8", "--optimizer.lr=0.5"]
    typed += ["--optimizer.relative_step=false"] * (cls is halfstep.Adafactor)
    arguments = parser.parse_args(typed).optimizer.init_args.as_dict()
    group = cls([torch.zeros(2, 2, requires_grad=True)], **arguments).param_groups[0]
    assert (group["moments"], group["lr"]) == ("int8", 0.5)


@pytest.mark.parametrize("cls", [halfstep.AdamW, halfstep.AnyPrecisionAdamW])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int8])
def test_moments_may_be_a_dtype(dtype, cls):
    weights = [torch.zeros(64, 64, requires_grad=True)]
    name = next(name for name in OPTIMIZERS.names() if OPTIMIZERS[name].cls is cls)
    edited = cls(weights, backend="portable")
    edited.param_groups[0]["moments"] = dtype
    for optimizer in (
        cls(weights, moments=dtype, backend="portable"),
        cls([{"params": weights, "moments": str(dtype)}], backend="portable"),
        halfstep.build_optimizer(name, weights, moments=dtype, backend="portable"),
        edited,
    ):
        optimizer.prepare()
        assert optimizer.state[weights[0]]["exp_avg"].dtype == dtype


def test_groups_that_share_a_tensor_lr_load_their_own_rates():
    optimizer = halfstep.AdamW([{"params": params()} for _ in range(2)], lr=torch.tensor(1.0))
    optimizer.load_state_dict(halfstep.AdamW([{"params": params(), "lr": lr} for lr in (0.5, 0.25)]).state_dict())
    assert [group["lr"].item() for group in optimizer.param_groups] == [0.5, 0.25]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1e-3}, "lr must be finite and at least 0"),
        ({"lr": float("nan")}, "lr must be"),
        ({"lr": torch.tensor(-1.0)}, "lr must be"),
        ({"lr": "fast"}, "lr must be a number"),
        ({"betas": (0.9, 1.0)}, r"betas\[1\] must be at least 0 and below 1"),
        ({"beta2": 1.5}, "beta2"),
        ({"betas": 0.9}, "betas must be 2 numbers"),
        ({"betas": "__import__('os').getpid(), 0.9"}, "must be a number"),
        ({"eps": -1}, "eps must be"),
        ({"weight_decay": float("inf")}, "weight_decay must be"),
        ({"max_grad_norm": -1}, "max_grad_norm must be"),
        ({"amsgrad": "false"}, "amsgrad must be True or False"),
        ({"moments": "fp8"}, "Choose from: bf16, fp16, fp32, .*int8"),
        ({"moments": None}, "Unknown moments"),
        ({"weights": "kahn"}, "Did you mean 'kahan'"),
        ({"rounding": "up"}, "nearest, stochastic"),
        ({"backend": "cuda"}, "auto, fused, portable"),
        ({"weight_decy": 0.1}, "Did you mean 'weight_decay'"),
        ({"moments": torch.float64}, "Unknown moments torch.float64"),
        ({"betas": (torch.tensor(1.0), 0.9)}, r"betas\[0\] must be"),
        ({"betas": (torch.zeros(2), 0.9)}, r"betas\[0\] must be a number"),
    ],
    ids=str,
)
@pytest.mark.parametrize("where", ["constructor", "group"])
def test_a_bad_option_is_refused_with_the_choices(options, message, where):
    with pytest.raises(halfstep.ConfigError, match=message):
        halfstep.AdamW(params(), **options) if where == "constructor" else halfstep.AdamW(
            [{"params": params(), **options}]
        )


@pytest.mark.parametrize("change", [{"lr": float("nan")}, {"betas": (1.0, 0.9)}, {"eps": -1.0}, {"moments": "int3"}])
def test_a_bad_value_written_later_stops_the_step(change):
    optimizer = halfstep.AdamW(weights := params())
    optimizer.param_groups[0].update(change)
    with pytest.raises(halfstep.ConfigError):
        take_steps(optimizer, (1,))
    assert torch.equal(weights[0], noise(4, 0))


def test_a_refused_group_is_not_added():
    optimizer = halfstep.AdamW([{"params": params(), "name": "body", "lr_scale": 0.5}], max_grad_norm=1.0)
    for group, message in (
        ({"params": params(), "max_grad_norm": 2.0}, "must agree"),
        ({"params": params(torch.float16), "weights": "split8"}, "not torch.float16"),
    ):
        with pytest.raises(halfstep.ConfigError, match=message):
            optimizer.add_param_group(group)
    assert len(optimizer.param_groups) == 1


def test_torchs_other_keywords_are_accepted():
    optimizer = halfstep.AdamW(params(), fused=True, foreach=False, capturable=True, differentiable=False)
    assert {key: optimizer.defaults[key] for key in ("lr", "eps", "weight_decay")} == {
        key: torch.optim.AdamW(params()).defaults[key] for key in ("lr", "eps", "weight_decay")
    }
    with pytest.raises(halfstep.ConfigError, match="differentiable"):
        halfstep.AdamW(params(), differentiable=True)


@pytest.mark.parametrize("spelling", [torch.float32, "float32", "torch.float32", "fp32", "float"])
def test_anyprecision_takes_dtypes_or_their_names(spelling):
    weights = params(torch.bfloat16)
    optimizer = halfstep.build_optimizer(
        "anyprecision_adamw", weights, variance_dtype=spelling, use_kahan_summation=True
    )
    optimizer.prepare()
    dtypes = [optimizer.state[weights[0]][key].dtype for key in ("exp_avg", "exp_avg_sq", "compensation")]
    assert dtypes == [torch.bfloat16, torch.float32, torch.bfloat16]
    with pytest.raises(halfstep.ConfigError, match="momentum_dtype 'int8'"):
        halfstep.AnyPrecisionAdamW(weights, momentum_dtype=torch.int8)


@pytest.mark.parametrize("name", ["adam", "adamw", "jukebox_adam", "anyprecision_adamw", "lamb"])
def test_a_configs_defaults_are_its_classs(name):
    assert halfstep.build_optimizer(name, params()).defaults == OPTIMIZERS[name].cls(params()).defaults


@pytest.mark.parametrize(
    ("config", "overrides", "expected"),
    [
        ("fused_adam", {}, {"backend": "fused"}),
        ("legacy_adam", {}, {"backend": "portable"}),
        ("tpu_adam", {}, {"backend": "portable"}),
        ("adam", {"use_old_adam": True, "fp16_adam_stats": True}, {"backend": "portable", "moments": "fp16"}),
        (FairseqAdamConfig(adam_eps=1e-4), {"lr": 0.5, "max_grad_norm": 2}, {"eps": 1e-4, "max_grad_norm": 2}),
        (OmegaConf.structured(FairseqAdamConfig(amsgrad=True)), {}, {"amsgrad": True}),
    ],
)
def test_names_dataclasses_and_dictconfigs_build(config, overrides, expected):
    optimizer = halfstep.build_optimizer(config, params(), **overrides)
    assert type(optimizer) is halfstep.FairseqAdam and expected.items() <= optimizer.defaults.items()


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("adm", {}, "Did you mean 'adam'.*lamb"),
        ("adam", {"adam_esp": 1}, "Did you mean 'adam_eps'"),
        ("adam", {"adam_eps": "tiny"}, "Bad value for optimizer.adam_eps"),
        ("adam", {"fp16_adam_stats": True, "moments": "int8"}, "means moments=fp16"),
        ("fused_adam", {"use_old_adam": True}, "means backend=portable"),
    ],
)
def test_a_bad_config_names_its_cause(name, overrides, message):
    with pytest.raises(halfstep.ConfigError, match=message):
        halfstep.build_optimizer(name, params(), **overrides)


def test_a_plain_torch_optimizer_registers(monkeypatch):
    registry = Registry("scratch_optimizer", halfstep.OptimizerConfig)
    monkeypatch.setattr(registration, "OPTIMIZERS", registry)

    @dataclass
    class SGDConfig(halfstep.OptimizerConfig):
        momentum: float = 0.5

    registry.register("sgd", dataclass=SGDConfig)(torch.optim.SGD)
    optimizer = halfstep.build_optimizer("sgd", params(), lr="0.1")
    assert (optimizer.defaults["lr"], optimizer.defaults["momentum"]) == (0.1, 0.5)
    with pytest.raises(halfstep.ConfigError, match="already has that name"):
        registry.register("sgd")(torch.optim.RMSprop)
    with pytest.raises(halfstep.ConfigError, match="MasterWeights"):
        halfstep.build_optimizer("sgd", params(), max_grad_norm=1.0)

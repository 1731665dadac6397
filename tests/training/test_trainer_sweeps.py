import subprocess
import sys

import pytest
import yaml
from trainer_runs import TRAIN_PY, USER_DIR, Results, arguments_for, assert_same_state, child_environment, mishap


def statuses(sweep, count):
    return [sweep.job(number).summary["status"] for number in range(count)]


@pytest.mark.integration
def test_precisions_cross_moments_and_each_job_equals_a_run_of_its_own(train):
    sweep = train("-m", "precision=fp32,bf16,fp16", "optimizer.moments=fp32,fp16,int8", "task.dim=128")
    summaries = [sweep.job(number).summary for number in range(9)]
    assert {(summary["status"], summary["backend"]) for summary in summaries} == {("finished", "cpu")}
    sizes = [summary["bytes_per_param"] for summary in summaries]
    assert sizes == pytest.approx([16, 12, 10, 14, 10, 8, 16, 12, 10], abs=0.2)
    assert_same_state(sweep.job(8), train("precision=fp16", "optimizer.moments=int8", "task.dim=128"))


def test_a_diverged_or_refused_job_is_recorded_and_the_rest_go_on(train):
    sweep = train("-m", "optimization.lr=1e30,-1,1e-3", code=1)
    assert "Its jobs: 1 diverged, 1 refused, 1 finished." in sweep.err
    assert statuses(sweep, 3) == ["diverged", "refused", "finished"]
    assert "overflowed" in sweep.job(0).summary["reason"] and "optimization.lr" in sweep.job(1).summary["reason"]


@pytest.mark.parametrize(("rates", "code"), [("1e30,1e-3", 0), ("1e30,1e31", 1)])
def test_a_sweep_fails_by_diverging_only_if_no_job_finishes(train, rates, code):
    train("-m", f"optimization.lr={rates}", code=code)


def test_a_key_that_only_some_optimizers_have_refuses_only_the_others(train):
    sweep = train("-m", "optimizer=lamb,adam", "++optimizer.amsgrad=true", code=1)
    assert statuses(sweep, 2) == ["refused", "finished"]


def test_values_in_brackets_are_not_split(train):
    sweep = train("-m", "optimizer.adam_betas=(0.9,0.98),(0.8, 0.9)")
    betas = [sweep.job(number).checkpoint["optimizer"]["param_groups"][0]["betas"] for number in range(2)]
    assert betas == [(0.9, 0.98), (0.8, 0.9)]


@pytest.mark.parametrize(("at", "status"), [(3, "interrupted"), (6, "finished")])
def test_a_signal_ends_the_whole_sweep(train, at, status):
    sweep = train("-m", "common.seed=1,2", *mishap("SIGTERM", at), code=143)
    assert statuses(sweep, 1) == [status]
    assert not sweep.job(1).folder.exists()


def test_each_job_resumes_from_its_own_subfolder_but_not_from_another_sweeps(train, tmp_path):
    train("-m", "optimizer.moments=fp32,bf16", "checkpoint.save_dir=saves", "optimization.max_update=4")
    again = train("-m", "optimizer.moments=fp32,bf16", "checkpoint.save_dir=saves")
    assert again.job(0).column("update") == again.job(1).column("update") == [5, 6]
    assert Results(tmp_path / "saves/1").checkpoint["settings"]["optimizer.moments"] == "bf16"
    other = train("-m", "optimizer.moments=fp32,int8", "checkpoint.save_dir=saves", code=1)
    assert statuses(other, 2) == ["finished", "refused"]
    assert "optimizer.moments, from bf16 to int8" in other.job(1).summary["reason"]


def sweep_in_a_process(folder, *settings):
    command = [sys.executable, TRAIN_PY, *arguments_for(folder, "-m", *settings)]
    done = subprocess.run(command, cwd=folder.parent, env=child_environment(), capture_output=True, text=True)
    assert done.returncode == 1 and " refused" in done.stderr.splitlines()[-1], done.stderr
    return Results(folder)


@pytest.mark.integration
def test_optuna_finds_the_lowest_loss_past_failed_trials(tmp_path):
    optuna = ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=8", "hydra.sweeper.n_jobs=1")
    search = ("hydra.sweeper.sampler.seed=1", "optimization.lr=choice(-1,1e-4,1e-2)")
    sweep = sweep_in_a_process(tmp_path / "sweep", *optuna, *search)
    assert set(statuses(sweep, 8)) == {"finished", "refused"}
    losses = [sweep.job(number).summary["valid_loss"] for number in range(8)]
    best = yaml.safe_load((sweep.folder / "optimization_results.yaml").read_text())
    assert best["best_params"] == {"optimization.lr": 0.01}
    assert best["best_value"] == min(filter(None, losses))


@pytest.mark.integration
@pytest.mark.parametrize(
    "launcher",
    [("hydra/launcher=joblib", "hydra.launcher.n_jobs=2"), ("hydra/launcher=submitit_local",)],
    ids=["joblib", "submitit"],
)
def test_launchers_run_plugins_in_their_own_processes(train, tmp_path, launcher):
    settings = (USER_DIR, "optimizer=stock_adamw", "precision=bf16")
    sweep = sweep_in_a_process(tmp_path / "sweep", *launcher, *settings, "optimizer.eps=-1,1e-8")
    assert statuses(sweep, 2) == ["refused", "finished"]
    assert_same_state(sweep.job(1), train(*settings))

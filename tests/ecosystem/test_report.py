"""halfstep-report, on run directories whose numbers are chosen so that each answer is known."""

import csv
import itertools
import json
import shutil
import statistics
import sys

import numpy as np
import pytest
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf

import halfstep.conf  # noqa: F401
from halfstep.training import cli, report
from halfstep.training.report import plots
from halfstep.training.report.comparison import Comparison, Tolerance
from halfstep.training.report.runs import find_runs


class Sweep:
    def __init__(self, folder, capsys):
        self.folder, self._capsys, self._numbers = folder, capsys, itertools.count()

    def add(self, overrides, loss=2.0, size=16.0, status="finished", scale=1.0, **summary):
        folder = self.folder / str(next(self._numbers))
        (folder / ".hydra").mkdir(parents=True)
        overrides = overrides.split() if isinstance(overrides, str) else overrides
        with initialize_config_module("halfstep.conf", version_base="1.3"):
            OmegaConf.save(compose("config", overrides), folder / ".hydra" / "config.yaml")
        OmegaConf.save(OmegaConf.create(overrides), folder / ".hydra" / "overrides.yaml")
        summary = {"updates": 3, "skipped": 0, "backend": "cpu", "step_time_ms": 5.0, "reason": None, **summary}
        summary.update(status=status, valid_loss=loss if status == "finished" else None, bytes_per_param=size)
        (folder / "summary.json").write_text(json.dumps(summary))
        if status != "refused":
            steps = [{"step": n, "loss": loss + 3 - n, "loss_scale": scale, "skipped": n == 2} for n in (1, 2, 3)]
            (folder / "metrics.jsonl").write_text("".join(json.dumps(step) + "\n" for step in steps))
        return folder

    def report(self, *options, draw=False):
        report.main([str(self.folder), *map(str, options), *([] if draw else ["--no-plots"])])
        self.text = self._capsys.readouterr().out
        self.heading, *self.lines = (line.split() for line in self.text.split("\n\n")[0].splitlines())
        with (self.folder / "report.csv").open(encoding="utf-8", newline="") as stream:
            self.records = list(csv.DictReader(stream))
        return self.text

    def column(self, name):
        return [record[name] for record in self.records]

    def numbers(self, name):
        return [float(value) if value else None for value in self.column(name)]


@pytest.fixture
def sweep(tmp_path, capsys):
    return Sweep(tmp_path / "my sweep", capsys)


def test_the_cheapest_setting_depends_on_the_tolerance(sweep):
    sweep.add("precision=fp16 optimizer.moments=int8", 2.05, 10, skipped=7, step_time_ms=8.25)
    sweep.add("precision=bf16 optimizer.moments=fp32", 2.01, 14)
    sweep.add("precision=fp32 optimizer.moments=fp32", 2.0, 16)
    sweep.add("precision=amp_bf16 optimizer.moments=fp32", 1.99, 16)

    assert "Cheapest within 1% of fp32 (#3): #2 precision=bf16 optimizer.moments=fp32, with 14.00" in sweep.report()
    assert "it has no error bar" in sweep.text
    assert sweep.heading[:4] == ["#", "precision", "optimizer.moments", "status"]  # no scaler: it follows precision
    assert sweep.lines[0] == ["1", "fp16", "int8", "finished", "2.0500", "+0.0500", "+2.50", "10.00", "8.2", "7"]
    assert sweep.numbers("gap") == pytest.approx([0.05, 0.01, 0, -0.01])
    assert sweep.column("within_tolerance") == ["false", "true", "true", "true"]
    for tolerance, cheapest in ("3%", 0), ("0.06", 0), ("0.03", 1), ("0", 2):
        sweep.report("--tolerance", tolerance)
        assert sweep.column("cheapest").index("true") == cheapest


def test_seeds_are_grouped_and_compared_in_pairs(sweep):
    full, narrow = [2.0, 2.2, 2.7], [2.01, 2.22, 2.73]
    for seed in range(3):
        sweep.add(f"precision=fp32 common.seed={seed}", full[seed])
        sweep.add(f"precision=bf16 common.seed={seed} checkpoint.save_dir=at{seed}", narrow[seed], 14, skipped=seed)
    sweep.add("precision=fp16 common.seed=2", 2.7)

    assert "2.3200 ± 0.3703  +0.0200 ± 0.0100" in sweep.report()
    assert sweep.column("runs") == ["0; 2; 4", "1; 3; 5", "6"]
    assert sweep.numbers("valid_loss_std") == pytest.approx([statistics.stdev(full), statistics.stdev(narrow), None])
    assert sweep.numbers("gap") == pytest.approx([0, 0.02, 0])
    assert sweep.numbers("skipped") == [0, 1, 0]


def test_failures_are_shown_and_never_chosen(sweep):
    for seed in 1, 2:
        sweep.add(f"precision=fp32 common.seed={seed}")
        sweep.add(f"precision=bf16 common.seed={seed}", size=None, status="refused", reason="No such\nformat.")
    sweep.add("precision=fp16 common.seed=1", 1.9, 8)
    sweep.add("precision=fp16 common.seed=2", size=8, status="diverged", reason="Overflow.")

    text = sweep.report()
    assert sweep.column("status") == ["finished", "refused", "diverged 1/2"]
    assert sweep.column("valid_loss") == ["2.0", "", "1.9"]
    assert "#2 (run 1, 3) refused: No such format.\n#3 (run 5) diverged: Overflow." in text
    assert "(#1): #1 precision=fp32, with 16.00 bytes per parameter." in text


def test_a_repeated_seed_gets_its_own_row(sweep):
    sweep.add("precision=fp32", status="interrupted")
    sweep.add("precision=fp32", 2.0)
    sweep.add("precision=fp32", 2.5)
    sweep.report()
    assert [line[1:3] for line in sweep.lines] == [["1", "finished"], ["2", "finished"], ["0", "interrupted"]]


def test_each_setting_is_compared_with_the_fp32_run_that_trains_the_same_thing(sweep):
    for optimizer, lr, loss in ("adam", 0.1, 2.0), ("adam", 0.2, 3.0), ("lamb", 0.1, 4.0):
        sweep.add(f"optimizer={optimizer} optimization.lr={lr} precision=bf16", loss + 0.01, 14)
        sweep.add(f"optimizer={optimizer} optimization.lr={lr} precision=fp32", loss)
    sweep.add("optimizer=adam optimization.lr=0.3 precision=bf16")
    sweep.add("optimizer=anyprecision_adamw optimization.lr=0.1 precision=fp32", size=12)  # adam or lamb?
    sweep.add("optimizer=anyprecision_adamw optimization.lr=0.2 precision=fp32", size=12)

    text = sweep.report()
    assert sweep.heading[1:5] == ["optimizer", "optimization.lr", "precision", "status"]
    assert sweep.column("baseline_row") == ["2", "2", "4", "4", "6", "6", "", "", "4"]
    assert text.count("Cheapest") == 3
    assert "Lowest loss: #2 optimizer=adam optimization.lr=0.1 precision=fp32, with 2.0000." in text
    assert "No finished fp32 run matches #7, #8." in text

    assert "Cheapest within 1% of baseline (#1)" in sweep.report("--baseline", sweep.folder / "0")
    assert sweep.numbers("gap")[5] == pytest.approx(1.99)


@pytest.mark.parametrize(
    "narrow", ["optimizer.fp16_adam_stats=true", "optimizer.moments=bf16", "comm.dtype=fp16", "scaler=static"]
)
def test_the_baseline_is_plain_fp32(narrow, sweep):
    sweep.add(narrow)
    sweep.add([])
    sweep.report()
    assert sweep.column("baseline_row") == ["2", "2"]


def test_a_difference_from_a_yaml_file_is_shown(sweep):
    sweep.add("precision=fp32")
    (sweep.add("precision=bf16 optimization.lr=0.5") / ".hydra" / "overrides.yaml").write_text("- precision=bf16")
    sweep.report()
    assert sweep.column("optimization.lr")[1] == "0.5"
    assert sweep.column("gap") == ["0.0", ""]


def test_text_from_a_config_stays_text(sweep):
    texts = ["=SUM(A1)", "+1", "-x", "@home", " =1", 'a,"b" é', "$\\frac$ \x1b[0m"]
    for text in texts:
        config = sweep.add("scaler=static", reason="=1+1", scale=128.0) / ".hydra" / "config.yaml"
        OmegaConf.save(OmegaConf.merge(OmegaConf.load(config), {"task": {"data": text, "dropout": -len(text)}}), config)

    assert "\x1b" not in sweep.report(draw=True)
    assert sweep.column("task.data") == [f"'{text}" for text in texts[:5]] + texts[5:]
    assert sweep.column("task.dropout")[0] == "-8"
    assert set(sweep.column("reason")) == {"'=1+1"}


def test_damaged_runs_do_not_stop_the_report(sweep):
    metrics = sweep.add("precision=fp32") / "metrics.jsonl"
    metrics.write_bytes(metrics.read_bytes()[:-9])
    (sweep.add("precision=bf16") / "summary.json").write_text('{"status": "fini')
    (sweep.add("precision=fp16") / "summary.json").unlink()
    shutil.rmtree(sweep.add("precision=amp_bf16") / ".hydra")
    (sweep.add("precision=amp_fp16") / "metrics.jsonl").unlink()
    (sweep.folder / "other").mkdir()
    (sweep.folder / "other" / "summary.json").write_text('{"of": "another program"}')
    (sweep.folder / "other" / "loop").symlink_to(sweep.folder)

    text = sweep.report(draw=True)
    assert sweep.column("status") == ["finished", "unreadable", "unreadable", "finished", "finished"]
    assert sweep.column("baseline_row")[3:] == ["", "1"]
    assert "#3 (run 2) unreadable: Cannot read summary.json: No such file" in text
    assert "#4 (run 3) not compared" in text


@pytest.mark.parametrize("text", ["[1]", "[" * 100_000, "9" * 400], ids=["list", "deep", "long"])
def test_absurd_records_do_not_stop_the_report(sweep, text):
    sweep.add("precision=fp32")
    summary = f'{{"status": "finished", "bytes_per_param": 1, "valid_loss": {text}}}'
    (sweep.add("precision=bf16") / "summary.json").write_text(summary)
    run = sweep.add("precision=fp16")
    (run / "metrics.jsonl").write_text(f'{{"step": {text}}}\n')
    for name in "config", "overrides":
        (run / ".hydra" / f"{name}.yaml").write_text(text)
    report = sweep.report()
    assert sweep.column("status") == ["finished", "unreadable", "finished"]
    assert "#3 (run 2) not compared" in report and "#3 (run 2) damaged" in report


def test_bad_requests_name_their_cause(sweep, tmp_path, capsys):
    refused = sweep.add([], status="refused")
    (tmp_path / "empty").mkdir()
    for arguments, message in [
        ([tmp_path / "absent"], "absent does not exist"),
        ([refused / "summary.json"], "is not a folder"),
        ([sweep.folder, tmp_path / "empty"], "empty holds no run"),
        ([sweep.folder, "--baseline", tmp_path], "is not the folder of one of the reported runs"),
        ([sweep.folder, "--baseline", refused], "its status is refused"),
        ([sweep.folder, "--output", refused / "summary.json" / "below"], "Choose another folder with --output"),
        *(([sweep.folder, f"--tolerance={bad}"], "give a share such as") for bad in ("-1%", "nan", "0,5%", "")),
    ]:
        with pytest.raises(SystemExit) as stop:
            report.main(list(map(str, arguments)))
        assert stop.value.code
        assert message in f"{stop.value.code} {capsys.readouterr().err}"


def test_without_matplotlib_the_rest_is_written(sweep, monkeypatch):
    sweep.add([])
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "For pictures, install matplotlib" in sweep.report(draw=True)
    assert [path.name for path in sweep.folder.glob("report*")] == ["report.csv"]


def test_the_pictures_show_the_numbers(sweep):
    sweep.add("precision=fp32", 2.0)
    sweep.add("precision=fp16", 2.01, 10, scale=1024.0)
    sweep.add("precision=bf16", 1e9, 14)
    painter = painter_of(sweep)

    losses, gaps = painter.loss().axes
    np.testing.assert_allclose(losses.lines[1].get_xydata(), [[1, 4.01], [2, 3.01], [3, 2.01]])
    np.testing.assert_allclose(gaps.lines[1].get_ydata(), 0.01)
    assert losses.get_ylim()[1] < 5

    scale, skips = painter.loss_scale().axes[0].lines
    assert scale.get_ydata().tolist() == [10, 10, 10]
    assert skips.get_xydata().tolist() == [[2, 10]]

    memory = painter.memory().axes[0]
    np.testing.assert_allclose([bars.lines[0].get_xydata()[0] for bars in memory.containers], [[16, 0], [10, 0.01]])
    assert memory.get_ylim()[1] < 0.1
    assert memory.get_legend().texts[2].get_text() == "#3 bf16 (off the scale at 1e+09)"


def painter_of(sweep):
    return plots._Painter(Comparison(find_runs([sweep.folder]), Tolerance(1, in_percent=True)))


def test_the_error_bar_is_that_of_the_paired_gap(sweep):
    for seed, (full, gap) in enumerate([(2.0, 0.01), (2.5, 0.02), (3.0, 0.03)]):
        sweep.add(f"precision=fp32 common.seed={seed}", full)
        sweep.add(f"precision=bf16 common.seed={seed}", full + gap, 14)
    (bar,) = painter_of(sweep).memory().axes[0].containers[1].lines[2]
    np.testing.assert_allclose(bar.get_segments(), [[[14, 0.01], [14, 0.03]]])


def test_a_better_optimizer_lies_lower(sweep):
    for optimizer, loss in ("adam", 2.2), ("muon", 2.0):
        sweep.add(f"optimizer={optimizer} precision=fp32", loss)
        sweep.add(f"optimizer={optimizer} precision=bf16", loss + 0.01, 14)
    assert "Its loss is +0.2100 from that of the best baseline, #3." in sweep.report()
    assert sweep.numbers("gap") == pytest.approx([0, 0.01, 0, 0.01])
    assert sweep.numbers("gap_to_best") == pytest.approx([0.2, 0.21, 0, 0.01])
    memory = painter_of(sweep).memory().axes[0]
    assert [bars.lines[0].get_ydata()[0] for bars in memory.containers] == pytest.approx([0.2, 0.21, 0, 0.01])
    bands = [(band.get_y(), band.get_height()) for band in memory.patches]
    np.testing.assert_allclose(bands, [(0.2, 0.022), (0, 0.02)], atol=1e-12)
    np.testing.assert_allclose(painter_of(sweep).loss().axes[1].lines[0].get_ydata(), 0.2)


def test_the_verdict_says_when_an_error_bar_reaches_the_tolerance(sweep):
    for seed, gap in enumerate([0.0, 0.015, 0.03]):
        sweep.add(f"precision=fp32 common.seed={seed}", 2.0)
        sweep.add(f"precision=bf16 common.seed={seed}", 2.0 + gap / 10, 14)
        sweep.add(f"precision=bf16 optimizer.moments=int4 common.seed={seed}", 2.0 + gap, 7)
    text = sweep.report()
    assert "(#1): #3 " in text and "Its error bar reaches the tolerance, which is +0.0200" in text
    assert "Clearly within it: #2 " in text
    assert sweep.column("borderline") == ["false", "false", "true"]
    assert "error bar" not in sweep.report("--tolerance", "2%")


def test_a_mean_curve_ends_with_its_first_seed(sweep):
    sweep.add("common.seed=1", 2.0)
    metrics = sweep.add("common.seed=2", 4.0, status="interrupted") / "metrics.jsonl"
    metrics.write_text("".join(metrics.read_text().splitlines(keepends=True)[:2]))
    np.testing.assert_allclose(painter_of(sweep).loss().axes[0].lines[0].get_ydata(), [5, 4, np.nan])


def test_blank_and_damaged_lines_drop_no_later_row(sweep):
    metrics = sweep.add([]) / "metrics.jsonl"
    first, second, third = metrics.read_text().splitlines()
    metrics.write_bytes(f"\ufeff{first}\r\n   \r\n{second}\n\n{third}".encode())
    assert [row["step"] for row in find_runs([sweep.folder])[0].steps()] == [1, 2, 3]
    assert "left out" not in sweep.report()
    metrics.write_text(f"{first}\n{second[:9]}\n{third}\n")
    assert [row["step"] for row in find_runs([sweep.folder])[0].steps()] == [1, 3]
    assert "are left out: 1, from line 2." in sweep.report()


def test_runs_on_other_data_are_not_ranked_together(sweep):
    for data, loss in ("easy", 1.0), ("hard", 5.0):
        sweep.add(f"task.data={data} task.dim=64", loss + 0.1)
        sweep.add(f"task.data={data} task.dim=128", loss)
    text = sweep.report()
    assert "Lowest loss among #1, #2: #2 " in text and "Lowest loss among #3, #4: #4 " in text
    assert all(map(painter_of(sweep)._is_on_scale, painter_of(sweep)._rows))
    assert "other data: #3, #4." in sweep.report("--baseline", sweep.folder / "0")
    assert sweep.column("baseline_row") == ["1", "1", "", ""]


def test_a_run_that_changed_its_settings_on_the_way_is_not_credited_with_the_last_ones(sweep):
    change = "optimizer.moments, from fp32 to int8 after update 2"
    sweep.add("precision=fp32")
    sweep.add("precision=bf16 optimizer.moments=int8", size=8, changed=[change])
    text = sweep.report()
    assert f"#2 (run 1) resumed with other settings: {change}." in text
    assert sweep.column("cheapest") == ["true", ""]


def test_a_run_that_predates_a_key_is_compared_with_one_that_has_it(sweep):
    path = sweep.add("precision=fp32") / ".hydra" / "config.yaml"
    config = OmegaConf.load(path)
    del config.common.compile, config.optimization.groups, config.optimization.decay_biases_and_norms
    OmegaConf.save(config, path)
    sweep.add("precision=bf16")
    sweep.report()
    assert sweep.column("baseline_row") == ["1", "1"] and "common.compile" not in sweep.heading


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_no_cell_is_a_formula_whatever_a_spreadsheet_splits_on(sweep, delimiter):
    for number, name in enumerate(["a;=2+2", 'b;"=2+2', "c\t+1", "d; @x", "e\n-1"]):
        sweep.add(f"optimization.max_update={number + 1}").rename(sweep.folder / name)
    sweep.report()
    assert sweep.column("runs")[0] == "a;'=2+2"
    with (sweep.folder / "report.csv").open(encoding="utf-8", newline="") as stream:
        cells = [cell for line in csv.reader(stream, delimiter=delimiter) for cell in line]
    assert [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))] == []


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.integration
def test_a_real_sweep_is_reported(sweep, monkeypatch):
    tiny = "task.layers=1 task.dim=16 task.context=8 dataset.max_valid_samples=16 optimization.max_update=3"
    swept = ["-m", "precision=fp32,fp16", "optimizer.weights=auto,split8", "optimization.lr=1e-3,1e30"]
    monkeypatch.setattr(sys, "argv", ["halfstep-train", *swept, *tiny.split(), f"hydra.sweep.dir='{sweep.folder}'"])
    with pytest.raises(SystemExit):  # two jobs are refused
        cli.main()

    text = sweep.report(draw=True)
    assert sweep.column("status") == ["finished", "diverged"] * 3 + ["refused"] * 2
    full, half = (json.loads((sweep.folder / job / "summary.json").read_text())["valid_loss"] for job in "04")
    assert sweep.numbers("gap")[4] == half - full
    for name in "loss", "loss_scale", "memory":
        assert (sweep.folder / f"report_{name}.png").read_bytes().startswith(b"\x89PNG")
    assert "Cheapest within 1% of fp32 (#1)" in text

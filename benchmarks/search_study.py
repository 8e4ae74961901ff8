"""Is the search worth running? Each command adds its figures to OUT/study.json, and prints them.

    python benchmarks/search_study.py search DATA OUT   # the preset, and a search beside it
    python benchmarks/search_study.py speed DATA OUT    # times what that left
    python benchmarks/search_study.py noise DATA OUT    # how exact fitness and latency are
    python benchmarks/search_study.py random DATA OUT   # random search, at an equal count
    python benchmarks/search_study.py ranking DATA OUT  # inherited against fine-tuned AP

The others need what `search` leaves. Training that was stopped goes on where it was.
"""

import itertools
import json
import time
from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np
import torch
import typer
from scipy.stats import bootstrap, kendalltau

from uavkernels.allocator import keep_freed_memory
from uavkernels.data.splits import DataSet
from uavkernels.metrics.scores import score
from uavkernels.models import Detector, train
from uavkernels.models.catalog import preset
from uavkernels.models.networks.building import build_model
from uavkernels.models.tensor_file import read_tensors, under
from uavkernels.models.training.checkpoint import Checkpoint
from uavkernels.models.training.folder import CHECKPOINT_FILE
from uavkernels.models.training.job import Job
from uavkernels.models.training.schedule import Schedule
from uavkernels.models.training.stepper import Stepper
from uavkernels.runtime.scanning import SCORE_FLOOR
from uavkernels.search import Supernet, search
from uavkernels.search.budget import Budget
from uavkernels.search.evolution import Candidate, breed
from uavkernels.search.extraction import Extractor
from uavkernels.search.finetuning import finetuning_loop
from uavkernels.search.fitness import hold_out
from uavkernels.search.front import best_within
from uavkernels.search.plan import SUPERNET_SHARE_WITH_SIZES
from uavkernels.search.run import configure_search
from uavkernels.search.stages import SUPERNET_FOLDER, TEACHER_FOLDER
from uavkernels.search.state import SearchState, saved_search_settings
from uavkernels.search.stopwatch import Stopwatch

MODEL = "autouavformer-nano"
SPEEDUP = 1.5  # That is asked of the winner.
ABOUT_EQUAL = 1.15  # Latencies within this factor of each other.

app = typer.Typer(help=__doc__)


def figures_in(out):
    path = out / "study.json"
    return json.loads(path.read_text()) if path.exists() else {}


def record(out, **figures):
    (out / "study.json").write_text(json.dumps(figures_in(out) | figures, indent=1))
    print(json.dumps(figures), flush=True)


class Study:
    """Holds the data and the supernet of the search in OUT, which need not have begun."""

    def __init__(self, data, out):
        self.out, self.folder = out, out / "search"
        saved = saved_search_settings(self.folder)
        config, recipe, space, self.settings = configure_search(MODEL, {}, saved)
        self.job = Job.prepare(data, config, recipe, None, None, 0)
        self.held = hold_out(self.job, self.settings)
        self.supernet = Supernet(self.job.config, space, self.settings.sampling)
        self.supernet.to(self.job.device)

    def load(self):
        tensors, _ = read_tensors(self.folder / SUPERNET_FOLDER / CHECKPOINT_FILE, Checkpoint)
        self.supernet.load_state_dict(under("average.", tensors))
        self.state = SearchState.load(self.folder)
        self.extractor = Extractor(self.supernet, self.held, self.settings.calibration_inputs)
        self.budget = Budget(self.extractor, self.settings, self.state.reference_ms)
        return self

    def candidate(self, architecture):
        latency, (scores,) = (
            self.budget.latency_ms(architecture),
            self.extractor.score([architecture]),
        )
        return Candidate(
            generation=0,
            architecture=architecture,
            parameters=self.supernet.count_parameters(architecture),
            ap=scores.ap,
            ap50=scores.ap50,
            latency_ms=latency,
        )

    def val_ap(self, architecture):
        return self.extractor.score([architecture], split=self.job.validation)[0].ap

    def finetune(self, architecture, name, steps):
        rate = self.settings.finetune_rate
        loop = finetuning_loop(self.extractor, architecture, self.job, rate, self.out / name, {})
        loop.run(Schedule(steps, 1), show=False)
        return loop.result().scores

    def first_generation(self):
        return [own for own in self.state.candidates if own.generation == 0]


def supernet_steps_per_preset_step(study, steps=40):
    """The two take turns on the same batches. A second go at each step finds its caches warm."""
    config = preset(MODEL).config.replace(num_classes=study.job.config.num_classes)
    models = build_model(config).to(study.job.device), study.supernet
    steppers, seconds = [Stepper(model, study.job.recipe) for model in models], np.zeros(2)
    batches = study.held.batches()
    for step in range(steps):
        start, batch = time.process_time(), next(batches)
        seconds += time.process_time() - start
        for index, stepper in enumerate(steppers):
            for _ in range(2):
                torch.manual_seed(step)
                start = time.process_time()
                stepper.step(*batch, 1e-4)
            seconds[index] += time.process_time() - start
    return seconds[0] / seconds[1]


@app.command("search")
def search_beside_the_preset(data: Path, out: Path, preset_epochs: int = 30, generations: int = 5):
    """Train the preset, then search with a supernet that trains for the same CPU time.

    The steps are shared as `--minutes` shares them, but counted, so that a busy machine does as
    many. As there, only the last step is scored.
    """
    trained = train(data, MODEL, out / "preset", epochs=preset_epochs, resume=True, progress=False)
    record(out, preset=[trained.steps, trained.scores.ap, trained.scores.ap50])
    study = Study(data, out)
    if "supernet_epochs" not in figures_in(out):
        steps = trained.steps * supernet_steps_per_preset_step(study)
        record(out, supernet_epochs=int(steps / study.held.steps_per_epoch))
    epochs = figures_in(out)["supernet_epochs"]
    finetune_steps = epochs * study.held.steps_per_epoch * (1 / SUPERNET_SHARE_WITH_SIZES - 1)
    options = {"min_speedup": SPEEDUP, "generations": generations, "supernet_epochs": epochs}
    options["finetune_epochs"] = round(finetune_steps / study.job.steps_per_epoch)
    for stage in ("supernet", "evolve", "finetune"):
        start = time.process_time()
        found = search(
            data,
            MODEL,
            study.folder,
            stage=stage,
            resume=True,
            progress=False,
            validations=1,
            **options,
        )
        name = f"{stage}_cpu_seconds"
        record(out, **{name: figures_in(out).get(name, time.process_time() - start)})

    inherited = study.load().val_ap(found.winner.architecture)
    record(out, winner=found.winner.model_dump() | {"inherited_val_ap": inherited})
    for name, own in {"winner_on_val": found.finetuned, "teacher_on_val": found.teacher}.items():
        record(out, **{name: own and [own.steps, own.scores.ap, own.scores.ap50]})


@app.command()
def speed(data: Path, out: Path, frames: int = 200, large: Path | None = None):
    """Time the fine-tuned models by turns with the trained preset, on whole val frames.

    `large` names a further set, whose frames are only timed.
    """
    reference = Detector.load(out / "preset")
    folders = {"winner": out / "search", "teacher": out / "search" / TEACHER_FOLDER}
    others = {name: Detector.load(folder) for name, folder in folders.items() if folder.exists()}
    for folder, count in [(data, frames), *([(large, frames // 20)] if large else [])]:
        stopwatch = Stopwatch(reference, DataSet(folder).for_scoring("val", None), frames=count)
        preset_ms = stopwatch.reference_ms
        speedups = {
            name: preset_ms / stopwatch.latency_ms(own, trimmed=0) for name, own in others.items()
        }
        title = f"speed on {folder.name}, {torch.get_num_threads()} threads"
        record(out, **{title: {"preset_ms": preset_ms, **speedups}})


@app.command()
def noise(data: Path, out: Path, candidates: int = 6, resamples: int = 30):
    """Give the standard deviations of one candidate's figures, beside those among candidates."""
    study = Study(data, out).load()
    chosen, split = study.first_generation()[-candidates:], study.held.validation
    architectures = [own.architecture for own in chosen]
    found = [
        list(study.extractor.detector(own).find(split.images(), SCORE_FLOOR))
        for own in architectures
    ]
    # Random halves of a set vary as much as new sets of its size would. All candidates get the same
    # halves, since what moves them all alike changes no rank.
    random = np.random.default_rng(0)
    draws = [np.sort(random.permutation(len(split))[::2]) for _ in range(resamples)]
    aps = np.array(
        [
            [score(split.subset(draw, split.name), [own[i] for i in draw]).ap for own in found]
            for draw in draws
        ]
    )
    differences = [aps[:, a] - aps[:, b] for a, b in itertools.combinations(range(len(found)), 2)]

    other = Extractor(
        study.supernet, replace(study.held, seed=1), study.settings.calibration_inputs
    )
    recalibrated = [
        s.ap - own.ap for s, own in zip(other.score(architectures), chosen, strict=True)
    ]
    retimed = [study.budget.latency_ms(own.architecture) / own.latency_ms for own in chosen]
    record(
        out,
        noise={
            "images": len(split),
            "by_images": np.std(differences, axis=1, ddof=1).mean() / 2**0.5,
            "by_calibration": np.std(recalibrated, ddof=1) / 2**0.5,
            "of_latency": np.std(np.log(retimed), ddof=1) / 2**0.5,
            "among_candidates": np.std([own.ap for own in study.first_generation()], ddof=1),
        },
    )


@app.command("random")
def random_search(data: Path, out: Path):
    """Go on from the search's first generation at random, to as many candidates as it scored."""
    study = Study(data, out).load()
    evolved, first = study.state.candidates, study.first_generation()
    tried, count = [own.architecture for own in first], len(evolved) - len(first)
    drawn = breed(study.supernet.space, [], tried, count, study.budget.fits, Random(0))
    at_random = first + [study.candidate(own) for own in drawn]
    record(out, at_random=[own.model_dump() for own in at_random])
    for speedup in (1, SPEEDUP):
        for name, candidates in {"evolution": evolved, "random": at_random}.items():
            best = best_within(candidates, study.state.reference_ms / speedup)
            figures = [best.latency_ms, best.ap, study.val_ap(best.architecture)]
            record(out, **{f"{name}_at_{speedup}": figures})


@app.command()
def ranking(data: Path, out: Path, candidates: int = 16, steps: int = 250):
    """Fine-tune the first few of `random`'s draws, and compare their val AP with their fitness."""
    study = Study(data, out).load()
    drawn = figures_in(out)["at_random"][len(study.first_generation()) :]
    chosen = [Candidate(**own) for own in drawn[:candidates]]
    tuned = [
        study.finetune(own.architecture, f"ranking/{number}", steps).ap
        for number, own in enumerate(chosen)
    ]
    columns = [own.ap for own in chosen], tuned, [own.latency_ms for own in chosen]
    inherited, tuned, latencies = map(np.array, columns)

    def tau(first, second):
        return kendalltau(first, second).statistic

    interval = bootstrap(
        (inherited, tuned), tau, paired=True, method="percentile", n_resamples=1000, random_state=0
    ).confidence_interval
    agreements = [
        np.sign((inherited[a] - inherited[b]) * (tuned[a] - tuned[b]))
        for a, b in itertools.combinations(range(len(chosen)), 2)
        if 1 / ABOUT_EQUAL < latencies[a] / latencies[b] < ABOUT_EQUAL
    ]
    record(
        out,
        ranking={
            "tau": [tau(inherited, tuned), *interval],
            "tau_at_equal_latency": [np.mean(agreements), len(agreements)],
            "tau_of_latency": tau(latencies, tuned),
            "inherited_tuned_latency": columns,
        },
    )


if __name__ == "__main__":
    keep_freed_memory()
    app()

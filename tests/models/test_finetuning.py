import json
import shutil

import huggingface_hub
import pytest
import torch
import transformers
from transformers.modeling_outputs import BaseModelOutput

from uavkernels.data.dataset import Category
from uavkernels.data.division import Division
from uavkernels.data.splits import DataSet
from uavkernels.data.synthetic import write_synthetic_set
from uavkernels.errors import DataWarning, InputError
from uavkernels.models import Detector, create_model, evaluate, train
from uavkernels.models.networks.building import build_model
from uavkernels.models.training.finetuning import open_initial_weights
from uavkernels.runtime import InferenceSettings

from ..helpers import TINY_MODEL, randomise, train_tiny

pytestmark = pytest.mark.usefixtures("blank_plots")

SMALL = {
    "d_model": 32,
    "encoder_hidden_dim": 32,
    "decoder_in_channels": [32] * 3,
    "decoder_attention_heads": 4,
    "decoder_ffn_dim": 64,
    "decoder_layers": 2,
    "num_queries": 20,
    "id2label": {0: "person", 1: "boat", 2: "car"},
    "tie_word_embeddings": False,
}


def d_fine():
    backbone = transformers.HGNetV2Config(
        stem_channels=[3, 16, 16],
        stage_in_channels=[16, 64, 256, 512],
        stage_mid_channels=[16, 32, 64, 128],
        stage_out_channels=[64, 256, 512, 1024],
        hidden_sizes=[64, 256, 512, 1024],
        stage_num_blocks=[1, 1, 2, 1],
        stage_numb_of_layers=[3] * 4,
        use_learnable_affine_block=True,
        out_indices=[2, 3, 4],
    )
    config = transformers.DFineConfig(
        backbone_config=backbone,
        encoder_in_channels=[256, 512, 1024],
        decoder_n_points=[3, 6, 3],
        **SMALL,
    )
    return transformers.DFineForObjectDetection(config)


def rt_detr(version="", widths=(64, 128, 256, 512)):
    backbone = transformers.RTDetrResNetConfig(
        hidden_sizes=list(widths), depths=[2] * 4, layer_type="basic", out_indices=[2, 3, 4]
    )
    config = getattr(transformers, f"RTDetr{version}Config")(
        backbone_config=backbone, encoder_in_channels=list(widths[1:]), **SMALL
    )
    return getattr(transformers, f"RTDetr{version}ForObjectDetection")(config)


def started(weights, model=None, classes=None, **options):
    start = open_initial_weights(weights, model)
    classes = start.classes if classes is None else [Category(0, name) for name in classes]
    ours = build_model(start.preset.config.replace(num_classes=len(classes), **options))
    return ours.eval(), "\n".join(start.load_into(ours, classes))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    torch.manual_seed(0)
    model = create_model("hsf-detr-nano", num_classes=3, denoising_queries=4, **TINY_MODEL)
    detector = Detector(
        randomise(model), ["car", "truck", "person"], InferenceSettings(size=(64, 96))
    )
    detector.save(path := tmp_path_factory.mktemp("own") / "own.safetensors")
    return path


@pytest.fixture
def own_file(original, tmp_path):
    return shutil.copyfile(original, tmp_path / original.name)


@pytest.mark.filterwarnings("error::uavkernels.errors.DataWarning")
@pytest.mark.parametrize("make", [d_fine, rt_detr, lambda: rt_detr("V2")])
@torch.no_grad()
def test_a_transformers_checkpoint_gives_its_own_features_and_boxes(tmp_path, make):
    theirs = make().eval()
    for name, part in theirs.model.named_children():
        kept = {
            key: getattr(part, key).clone() for key in ("up", "reg_scale") if hasattr(part, key)
        }
        randomise(part).load_state_dict(kept, strict=False)
        for key, tensor in part.state_dict().items() if name == "backbone" else ():
            if "running" in key or key.endswith("stem1.lab.bias"):
                tensor.uniform_(0.5, 1.5).mul_(-1 if "lab" in key else 1)
    theirs.save_pretrained(tmp_path)
    ours, report = started(tmp_path, num_queries=20)
    images = torch.rand(2, 3, 64, 96)
    features = [level for level, _ in theirs.model.backbone(images, torch.ones(2, 64, 96))]
    torch.testing.assert_close(list(ours.backbone(images))[-3:], features, rtol=1e-4, atol=1e-4)

    maps = [torch.randn(2, 32, 8 // step, 56 // step) for step in (1, 2, 4)]
    expected = theirs(images, encoder_outputs=BaseModelOutput(last_hidden_state=maps))
    found = ours.decode(maps, torch.ones(2))
    torch.testing.assert_close(
        list(found), [expected.logits, expected.pred_boxes], rtol=1e-3, atol=1e-3
    )
    assert ours.pretrained_parameters()
    assert all(words in report for words in ("backbone (", "decoder (", "new: ", "heads are kept"))


def test_a_hub_name_is_fetched_and_what_does_not_suit_is_reported(dataset, tmp_path, monkeypatch):
    rt_detr(widths=(8, 8, 8, 8)).save_pretrained(folder := tmp_path / "hub")
    asked = []
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda *a, **k: asked.append((a, k)) or folder
    )
    with pytest.warns(DataWarning, match="its backbone is not one of hsf-detr-nano's"):
        result = train(
            dataset, "hsf-detr-nano", tmp_path / "run", weights="someone/rt-detr", epochs=1, size=64
        )
    assert asked == [
        (("someone/rt-detr",), {"allow_patterns": ["config.json", "model.safetensors"]})
    ]
    assert Detector.load(result.weights).model.config.width == 32
    with pytest.raises(InputError, match="suits rt-detr-r18, not autouavformer"):
        open_initial_weights(folder, "autouavformer")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"learn_initial_query": True}))
    with pytest.raises(InputError, match=r"nothing of .* learn_initial_query is True"):
        open_initial_weights(folder, None)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"nor transformers' model\.safetensors"):
        open_initial_weights(folder, None)


@pytest.mark.parametrize(
    "name", ["set/absent", "old/best.safetensors", "runs/hsf-detr", "a/b/c", "absent"]
)
def test_a_mistyped_path_is_not_looked_for_on_the_hub(dataset, monkeypatch, name):
    monkeypatch.chdir(dataset.parent)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    with pytest.raises(InputError, match="no such weights file"):
        open_initial_weights(name, None)


def test_the_same_classes_keep_every_tensor(own_file):
    ours, report = started(own_file)
    torch.testing.assert_close(ours.state_dict(), Detector.load(own_file).model.state_dict())
    assert "heads are kept" in report
    assert "recipe of hsf-detr-nano" in report


def test_other_classes_get_new_heads_but_keep_the_rows_that_they_share(own_file):
    ours, report = started(own_file, classes=["boat", "Person", "car"])
    theirs = Detector.load(own_file).model.state_dict()
    for name, tensor in ours.state_dict().items():
        if "class_head" in name or "label_embedding" in name:
            assert torch.equal(tensor[1:3], theirs[name][[2, 0]])
            assert not torch.equal(tensor[0], theirs[name][0])
        else:
            assert torch.equal(tensor, theirs[name])
    assert "heads are replaced, but for the rows of Person, car" in report


def test_training_starts_from_the_file_and_takes_its_input_size(dataset, own_file, capsys):
    result = train(dataset, out=dataset / "run", weights=own_file, epochs=1, learning_rate=1e-9)
    before, after = Detector.load(own_file), Detector.load(result.weights)
    assert after.inference.size == (64, 96)
    torch.testing.assert_close(*(list(d.model.parameters()) for d in (before, after)))
    assert "class heads are kept" in capsys.readouterr().err


def test_weights_that_cannot_be_trained_are_refused(own_file):
    with pytest.raises(InputError, match="holds an hsf-detr, not an autouavformer"):
        open_initial_weights(own_file, "autouavformer")
    with pytest.warns(DataWarning, match="do not fit the model"):
        started(own_file, feedforward_width=64)
    detector = Detector.load(own_file)
    detector.model.fuse()
    detector.save(own_file)
    with pytest.raises(InputError, match="is fused"):
        open_initial_weights(own_file, None)


def test_a_scale_that_only_the_tensors_state_is_not_missed(tmp_path):
    theirs = d_fine()
    theirs.model.decoder.reg_scale.data.fill_(8)
    theirs.save_pretrained(tmp_path)
    with pytest.warns(DataWarning, match="decoder is not ours, as reg_scale is 8"):
        assert all(
            name.startswith("backbone") for name in open_initial_weights(tmp_path, None).tensors
        )


@pytest.mark.parametrize(
    "view", [{}, {"tiled": False}, {"tiled": False, "scene_tile": 128, "scene_overlap": 16}]
)
def test_fine_tuning_sees_images_as_the_first_run_did(dataset, finished_run, view):
    first = finished_run(**view) / "best.safetensors"
    second = train(dataset, out=dataset / "tuned", weights=first, epochs=1, progress=False).weights
    before, after = (Detector.load(file).inference.replace(threshold=0) for file in (first, second))
    assert after == before


@pytest.mark.filterwarnings("ignore::uavkernels.errors.DataWarning")
def test_no_image_that_earlier_weights_trained_on_is_held_out(tmp_path):
    """The first run has splits of its own, and the others divide a pool that keeps growing."""
    write_synthetic_set(data := tmp_path / "set", train=6, val=6, size=(64, 64))
    weights = train_tiny(data, "run0").weights
    Detector.load(weights).save(weights)  # Saving again must not forget them.
    pool, seen = tmp_path / "pool", {f"train{number}.jpg" for number in range(6)}
    pool.mkdir()
    for run, count in enumerate((3, 6), start=1):
        for split, numbers in (("train", range(6)), ("val", range(count))):
            for number in numbers:
                shutil.copy(data / split / f"{number:04}.jpg", pool / f"{split}{number}.jpg")
                (pool / f"{split}{number}.txt").write_text("0 0.5 0.5 0.2 0.2")
        weights = train_tiny(pool, f"run{run}", weights=weights, seed=run).weights
        division = Division.beside(weights)
        assert division.val
        assert seen.isdisjoint(division.val)
        seen |= set(division.train)
    assert evaluate(pool, weights, progress=False).images == len(division.val)
    with pytest.warns(DataWarning, match="the starting weights were trained on . of the 6 images"):
        DataSet(data).for_training(0, Detector.load(weights).trained_on)

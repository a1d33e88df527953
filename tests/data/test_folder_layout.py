import numpy as np
import pytest
from PIL import Image

from gradbound.data.sources import check_options, open_source
from gradbound.errors import DataError


def read(root, tree, **options):
    """`tree` names folders, as in "train/a,b test/a,b". The k-th word's images have the value k."""
    for value, word in enumerate(tree.split()):
        parent, _, names = word.rpartition("/")
        for name in names.split(","):
            (root / parent / name).mkdir(parents=True)
            for number in range(5):
                Image.new("L", (2, 2), value).save(root / parent / name / f"{number}.png")
    return open_source("folder", check_options("folder", {"path": str(root), **options}), None)


@pytest.mark.parametrize(
    ("tree", "options"),
    [
        ("Training/a,b,c Testing/a,b,c", {}),
        ("seg_train/a,b,c seg_test/a,b,c seg_pred", {}),
        ("TrainSet/a,b,c validation-data/a,b,c", {}),
        ("train/a,b,c test/a,b,c val/a,b,c train_small/a,b,c", {}),
        ("train/a,b,c val/a,b,c test", {}),
        ("lernen/a,b,c prüfen/a,b,c", {"splits": ["lernen", "prüfen"]}),
        ("1/x/a,b,c 2/x/a,b,c", {"splits": ["1/x", "2/x"]}),
    ],
)
def test_splits_are_not_classes(tree, options, tmp_path):
    source = read(tmp_path, tree, **options)
    assert source.num_classes == 3
    for value, split in enumerate(map(source.split, ("train", "test"))):
        assert (split.x == value).all() and np.bincount(split.y).tolist() == [5, 5, 5]
    assert source.note.count("is not used") == len(tree.split()) - 2


@pytest.mark.parametrize(
    ("tree", "options"),
    [
        ("car train", {}),
        ("car/taxi,van train/diesel,steam", {}),
        ("benign/p1,p2 malignant/p3,p4", {}),
        ("cat/images dog/images", {}),
        ("cat/train,test dog/train,test", {}),
        ("contest/p1,p2 restraint/p3,p4", {}),
        ("cat/day,night dog/day,night", {"splits": []}),
    ],
)
def test_classes_that_look_like_splits_stay_classes(tree, options, tmp_path):
    source = read(tmp_path, tree, **options)
    train = source.split("train")
    assert source.num_classes == 2 and (train.x[:, 0, 0, 0] == train.y).all()


def test_a_lone_training_folder_gives_the_test_split_too(tmp_path):
    source = read(tmp_path, "Training/a,b,c")
    assert (source.num_classes, source.train_size) == (3, 9)


@pytest.mark.parametrize(
    ("tree", "options", "message"),
    [
        ("lernen/a,b prüfen/a,b", {}, r"both hold a, b.*dataset\.splits=\[lernen,prüfen\]"),
        ("train/a,b other/a,b", {}, "both hold a, b"),
        ("train1/a,b train2/a,b test/a,b", {}, "several are named like the same split"),
        ("car train/diesel,steam", {}, "train holds folders, and not all do"),
        ("Training Testing", {}, "hold no class folders"),
        ("Training/a,b Testing", {}, "Testing has no class folders"),
        ("Training/a,b,c Testing/a,b", {}, "'c' is empty in the test split"),
        ("train/a,b", {"splits": ["train", "tset"]}, "tset is not a folder"),
        ("train/a,b", {"splits": ["train", "train/"]}, "at most one other"),
    ],
)
def test_an_unclear_layout_is_refused(tree, options, message, tmp_path):
    with pytest.raises(DataError, match=message):
        read(tmp_path, tree, **options)

from gradbound.config.differences import differences


def test_only_what_differs_within_a_kind_is_shown():
    settings = [
        {"train": "sgd", "train.epochs": 2, "lam": ["m"], "model.skip": True},
        {"train": "none", "lam": [1.0, "m"], "model.skip": True, "model.extra": None},
        {"train": "sgd", "train.epochs": 2, "lam": ["m"], "model.skip": False},
        {"train": "sgd", "train.epochs": 9, "lam": ["m"], "model.skip": False},
    ]
    assert differences(settings, "aabb") == [
        " train=sgd lam=m",
        " train=none lam=[1.0,m]",
        " train.epochs=2",
        " train.epochs=9",
    ]

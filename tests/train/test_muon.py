import pytest
import torch
from helpers import blobs
from torch import nn

import gradbound
from gradbound.train.muon import Muon, orthogonalised


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
def test_the_singular_vectors_stay_and_the_singular_values_come_near_one(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    found = left.T @ orthogonalised(left * torch.logspace(-1.5, 0, 6) @ right) @ right.T
    torch.testing.assert_close(found, found.diag().diag(), atol=1e-4, rtol=0)
    assert 0.6 < found.diag().min() < found.diag().max() < 1.25


def test_a_convolution_takes_the_steps_of_torchs_muon_on_its_matrix():
    ours = nn.Parameter(torch.randn(8, 4, 3, 3).contiguous(memory_format=torch.channels_last))
    start, theirs = ours.detach().clone(), nn.Parameter(ours.detach().flatten(1).clone())
    settings = {"momentum": 0.8, "ns_steps": 4, "adjust_lr_fn": "match_rms_adamw"}
    optimisers = Muon([ours], 0.05), torch.optim.Muon([theirs], weight_decay=0.05, **settings)
    for _ in range(3):
        ours.grad = torch.randn_like(ours)
        theirs.grad = ours.grad.flatten(1).clone()
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = 0.1
            optimiser.step()
    # torch's works in bfloat16.
    assert (ours.flatten(1) - theirs).norm() < 0.05 * (ours - start).norm()


@pytest.mark.parametrize("hidden", [0, 2])
def test_a_net_with_or_without_hidden_matrices_learns_by_it(hidden):
    model = nn.Sequential(*(nn.Linear(5, 5) for _ in range(hidden)), nn.Linear(5, 3))
    settings = {"prior_optimizer": "muon", "prior_epochs": 40, "prior_learning_rate": 0.05}
    found = gradbound.certify(model, blobs(400, separation=4), method="hold_out", **settings)
    assert found.risk_bound < 0.1

"""The attention figures and the check on the crafter package."""

from pathlib import Path

import attention
import confirm
import imageio.v2 as imageio
import pytest
import torch
from conftest import read_checkpoint, train_briefly

import ppo_ca
import ppo_cnn
import ppo_sa
from crafter_ood_env import ACTIONS


def test_attention_is_upsampled_to_its_patch():
    weights = torch.eye(16)[6].view(1, 4, 4)  # row 1, column 2; a panel is 4 times the frame's size
    heat = attention.upsample_attention(weights, ppo_ca.Args())[0]
    assert heat[64:128, 128:192].min() == 1
    assert heat.sum() == 64 * 64


@pytest.mark.parametrize(("script", "per", "row_count"), [(ppo_sa, "mean", 2), (ppo_ca, "slot", 3)])
@pytest.mark.usefixtures("shorten_evaluations")
def test_attention_figures(script, per, row_count):
    train_briefly(script, "run", total_timesteps=256, abundance_train="hard4")
    directory = attention.draw_attention(attention.Options(Path("run"), per, columns=2))
    assert imageio.imread(directory / "episode.png").std() > 20
    with imageio.get_reader(directory / "episode.mp4") as video:
        assert video.get_data(10).shape[0] == row_count * attention.PANEL_SIZE


def test_confirm_gives_the_success_rates_of_a_fixed_policy():
    train_briefly(ppo_cnn, "run", total_timesteps=256, ood_train=(0.5,))
    checkpoint = read_checkpoint("run")
    checkpoint["agent"]["actor.bias"][ACTIONS.index("sleep")] = 1000
    torch.save(checkpoint, "run/checkpoint.pt")
    table = confirm.confirm_score(Path("run"), episodes=2)
    rates = dict(line.rsplit(maxsplit=1) for line in table.splitlines()[1:23])
    assert {name: rate for name, rate in rates.items() if rate != "0.0"} == {"wake up": "100.0"}
    assert f"{101 ** (1 / 22) - 1:.2f}   the last policy, on default Crafter (2 episodes)" in table

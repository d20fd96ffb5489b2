"""Variants, abundance, the hidden inventory and users' textures."""

import inspect
import types

import crafter.worldgen
import numpy as np
import pytest
from oracle import LockstepEnvs
from PIL import Image

from crafter_engine.data import Kind, Material
from crafter_engine.textures import COLOURS, load_variants
from crafter_ood_env import ABUNDANCE, CrafterEnv, CrafterVectorEnv, InputError


@pytest.mark.parametrize("probs", [(1, 0, 0, 0), (0, 1 / 3, 1 / 3, 1 / 3), (0.1, 0.2, 0.3, 0.4)])
def test_variant_frequencies_match_their_probabilities(probs):
    envs = CrafterVectorEnv(64, variant_probs=probs)
    envs.reset(seed=0)
    worlds = envs.batch.worlds
    groups = [
        worlds["variant"][worlds["material"] == material] for material in (Material.TREE, Material.STONE, Material.COAL)
    ]
    groups += [
        worlds["creatures"]["variant"][worlds["creatures"]["kind"] == kind] for kind in range(Kind.COW, Kind.ARROW)
    ]
    for variants in groups:
        assert np.bincount(variants, minlength=4) / len(variants) == pytest.approx(probs, abs=2 / len(variants) ** 0.5)
    assert not worlds["variant"][worlds["material"] == Material.IRON].any()


def test_variants_change_the_pixels_and_nothing_else():
    plain = CrafterVectorEnv(8)
    varied = CrafterVectorEnv(8, variant_probs=0.0)
    assert (plain.reset(seed=3)[0] != varied.reset(seed=3)[0]).any()
    for action in np.random.default_rng(0).integers(17, size=(400, 8)):
        a = plain.step(action)
        b = varied.step(action)
        assert np.array_equal(a[1:4], b[1:4])
        assert np.array_equal(a[4]["semantic"], b[4]["semantic"])
        live = np.arange(varied.batch.worlds["creatures"].shape[1]) < varied.batch.worlds["slot_count"][:, None]
        creatures = varied.batch.worlds["creatures"][live]
        assert creatures["variant"][
            np.isin(creatures["kind"], [Kind.COW, Kind.ZOMBIE, Kind.SKELETON])
        ].all()  # spawns too


def test_placed_stone_samples_a_variant_and_keeps_it():
    env = CrafterEnv(variant_probs=(0, 0, 1, 0))
    env.reset(seed=0)
    env.batch.worlds["player"]["inventory"] = 9
    for action in 7, 0, 0:
        env.step(action)
        assert (env.batch.worlds["material"][0, 32, 33], env.batch.worlds["variant"][0, 32, 33]) == (Material.STONE, 2)


def test_variants_are_painted_in_their_colours():
    for name, (first, *others) in load_variants(None).items():
        for image, colour in zip(others, COLOURS[name], strict=True):
            assert 0.1 < (np.array(image)[..., :3] == colour).all(-1).mean() < 0.95
            assert np.array_equal(np.array(image)[..., 3], np.array(first)[..., 3])


@pytest.mark.parametrize("name", ["easy2", "easy4", "hard2", "hard4", "mix4"])
def test_abundance_is_crafter_with_five_other_thresholds(name, monkeypatch):
    source = inspect.getsource(crafter.worldgen)
    for old, new in zip(ABUNDANCE["default"], ABUNDANCE[name], strict=True):
        assert source.count(f"uniform() > {old}:") == 1
        source = source.replace(f"uniform() > {old}:", f"uniform() > ({new}):")
    module = types.ModuleType("worldgen")
    module.__package__ = "crafter"
    exec(source, vars(module))
    monkeypatch.setattr(crafter.env, "worldgen", module)
    LockstepEnvs(seed=1, abundance=name).run_actions(*["move_left", "do"] * 10)


@pytest.mark.parametrize(("size", "top"), [(64, 49), (72, 56)])
def test_no_inventory_blacks_out_the_two_bottom_rows(size, top):
    shown, hidden = (CrafterEnv(image_size=size, inventory=flag).reset(seed=0)[0] for flag in (True, False))
    assert np.array_equal(shown[:top], hidden[:top])
    assert shown[top:].any()
    assert not hidden[top:].any()


def save_textures(directory, convert=lambda image: image):
    directory.mkdir()
    for name, (_, *others) in load_variants(None).items():
        for number, image in enumerate(others, 1):
            convert(image).save(directory / f"{name}{number}.png")
    return directory


def render_first_frames(**keywords):
    return CrafterVectorEnv(16, variant_probs=0.0, abundance="mix4", **keywords).reset(seed=0)[0]


def test_builtin_variants_in_a_texture_dir_give_the_same_frames(tmp_path):
    assert np.array_equal(
        render_first_frames(texture_dir=save_textures(tmp_path / "mes tuiles é")), render_first_frames()
    )


@pytest.mark.parametrize(("mode", "size"), [("RGB", (16, 16)), ("P", (3, 5)), ("L", (200, 200)), ("LA", (1, 1))])
def test_textures_in_any_mode_and_size(tmp_path, mode, size):
    clean = save_textures(tmp_path / "clean", lambda _: Image.new("RGBA", (16, 16), (204, 204, 204)))
    saved = save_textures(tmp_path / "saved", lambda _: Image.new("RGB", size, (204, 204, 204)).convert(mode))
    assert np.array_equal(render_first_frames(texture_dir=saved), render_first_frames(texture_dir=clean))
    assert not np.array_equal(render_first_frames(texture_dir=saved), render_first_frames())


def test_a_bad_texture_is_named(tmp_path):
    directory = save_textures(tmp_path / "textures")
    (directory / "cow2.png").write_text("not an image")
    with pytest.raises(InputError, match="cow2.png is not a readable image"):
        CrafterEnv(texture_dir=directory)
    (directory / "cow2.png").unlink()
    with pytest.raises(InputError, match="cow2.png is missing"):
        CrafterEnv(texture_dir=directory)


def test_texture_file_names_are_case_insensitive(tmp_path):
    directory = save_textures(tmp_path / "textures")
    (directory / "tree1.png").rename(directory / "Tree1.PNG")
    assert np.array_equal(render_first_frames(texture_dir=directory), render_first_frames())
    (directory / "tree1.png").touch()
    with pytest.raises(InputError, match="ambiguous"):
        CrafterEnv(texture_dir=directory)

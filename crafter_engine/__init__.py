"""Crafter 1.8.3 (Danijar Hafner), bit for bit, compiled with numba. Use it through `crafter_ood_env`.

data        names and rule tables, read from the crafter package
state       the world record, and the operations that keep it consistent
snapshot    world records as bytes, with checksums and validation
rng         the game's random stream, and a second one for the variants
noise       the simplex noise for the terrain
worldgen    a new episode's terrain and creatures
player      the player's actions and needs
creatures   cows, zombies, skeletons, arrows and plants
population  spawning and despawning
game        the reset and the step of one world
textures    Crafter's images and the variants, composited into tiles
render      frames
settings    validation of the environment's keywords
batch       many worlds behind one compiled call
layout      a batch's results in the layouts of Gymnasium and crafter.Recorder
dropin      `Env`, which has the interface of crafter.Env
keyboard    interactive play
jit         compiler options and the cache
"""

__version__ = "0.6.0"

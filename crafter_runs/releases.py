"""The scripts that this project has released, by code hash. Any other hash is a user's edit."""

SCRIPT_HASHES = {  # oldest release first; tests/test_release.py prints the entry for a new one
    "0.1.0": {
        "ppo_ca.py": "043656c4f1df",
        "ppo_cnn.py": "b5d24c519e76",
        "ppo_lstm.py": "04561275dc3e",
        "ppo_sa.py": "ee6026a5b667",
        "ppo_spcnn.py": "d8cf1e872255",
        "ppo_tile.py": "ed0b5904e094",
    },
    "0.2.0": {
        "ppo_ca.py": "b333e99acff8",
        "ppo_cnn.py": "4c6187994819",
        "ppo_lstm.py": "a0427ddda4e3",
        "ppo_sa.py": "e9e6dc88565b",
        "ppo_spcnn.py": "114d72bd5045",
        "ppo_tile.py": "3220adcac882",
    },
    "0.3.0": {
        "ppo_ca.py": "b333e99acff8",
        "ppo_cnn.py": "4c6187994819",
        "ppo_lstm.py": "a0427ddda4e3",
        "ppo_sa.py": "e9e6dc88565b",
        "ppo_spcnn.py": "114d72bd5045",
        "ppo_tile.py": "05053a2118d2",
    },
    "0.4.0": {
        "ppo_ca.py": "b333e99acff8",
        "ppo_cnn.py": "4c6187994819",
        "ppo_lstm.py": "a0427ddda4e3",
        "ppo_sa.py": "e9e6dc88565b",
        "ppo_spcnn.py": "114d72bd5045",
        "ppo_tile.py": "58d70d954585",
    },
    "0.5.0": {
        "ppo_ca.py": "5b8c124dfa68",
        "ppo_cnn.py": "e730b9bb7e46",
        "ppo_lstm.py": "d762c88835ef",
        "ppo_sa.py": "ea7827ec50f8",
        "ppo_spcnn.py": "83196f5617d5",
        "ppo_tile.py": "92614e7b5ae2",
    },
    "0.6.0": {
        "ppo_ca.py": "83b7383ec041",
        "ppo_cnn.py": "28f131fca33d",
        "ppo_lstm.py": "e00a0461c3da",
        "ppo_sa.py": "8eb104f89f67",
        "ppo_spcnn.py": "a3eb971bdc48",
        "ppo_tile.py": "c75c53776183",
    },
}
LIBRARY_HASH = "e929be47736f"  # of this commit; see identity.hash_library
RESULT_CHANGES = {  # the releases that changed a script's algorithm, so that its earlier runs are another experiment
    "ppo_sa.py": ["0.2.0"],
    "ppo_tile.py": ["0.2.0", "0.3.0", "0.4.0"],
}
VERSIONS = list(SCRIPT_HASHES)


def find_release(script_name: str, code_hash: str) -> str | None:
    """Return the newest release that shipped this script, or None if it is not an unedited shipped script."""
    return next((version for version in VERSIONS[::-1] if SCRIPT_HASHES[version].get(script_name) == code_hash), None)


def is_shipped_name(script_name: str) -> bool:
    return script_name in SCRIPT_HASHES[VERSIONS[-1]]


def get_revision(script_name: str, version: str) -> str:
    """Return the first release in which the script had the algorithm that it has in `version`."""
    changes = [VERSIONS[0], *RESULT_CHANGES.get(script_name, [])]
    return [change for change in changes if VERSIONS.index(change) <= VERSIONS.index(version)][-1]


def describe_code(script_name: str, code_label: str) -> str:
    """Describe a release or a code hash. The result is empty if the code has this release's algorithm."""
    if code_label not in VERSIONS:
        return f"code {code_label}"
    revision = get_revision(script_name, code_label)
    return "" if revision == get_revision(script_name, VERSIONS[-1]) else f"version {revision}"

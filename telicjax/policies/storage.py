"""Policies as NumPy archives of named arrays, without pickle."""

import io
import zipfile
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath
from jaxtyping import PyTree

from telicjax.io.atomic import write_atomically
from telicjax.io.results import require_known_format
from telicjax.policies.stepwise import StepPolicy
from telicjax.policies.tabular import TabularPolicy

FORMAT_VERSION = 1


def save_policy(policy: PyTree, path: str | Path, *, overwrite: bool = False) -> None:
    """Write the arrays and numbers of any policy, each under its path in the tree.

    Examples:
        >>> tx.save_policy(tx.GaussianPolicy(2.0), "policy.npz")
        >>> print(np.load("policy.npz")["policy.mean"])
        2.0
    """
    arrays: dict[str, Any] = {name: np.asarray(leaf) for name, leaf in _named_leaves(policy).items()}
    content = io.BytesIO()
    np.savez(content, format_version=FORMAT_VERSION, kind=type(policy).__name__, **arrays)
    write_atomically(path, content.getbuffer(), overwrite=overwrite)


def load_policy(path: str | Path, like: PyTree = None) -> PyTree:
    """Read a policy. Any but a `TabularPolicy` or `StepPolicy` needs `like`, a policy built the same way.

    Examples:
        >>> tx.save_policy(tx.GaussianPolicy(2.0), "policy.npz")
        >>> print(tx.load_policy("policy.npz", like=tx.GaussianPolicy()).mean)
        2.0
    """
    try:
        with Path(path).open("rb") as file:
            arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
    except (ValueError, zipfile.BadZipFile, EOFError):
        raise ValueError(f"{path} is damaged or is not a saved policy") from None
    require_known_format(path, arrays.pop("format_version", np.array(None)).item(), FORMAT_VERSION)
    kind = str(arrays.pop("kind"))
    if like is None:
        tables = {table.__name__: table for table in (TabularPolicy, StepPolicy)}
        if kind not in tables:
            raise ValueError(f"{path} holds a {kind}; pass like=, a policy built the same way")
        return tables[kind](arrays["policy.logits"])
    wanted, found = (
        {name: np.shape(leaf) for name, leaf in tree.items()} for tree in (_named_leaves(like), arrays)
    )
    for name in sorted(wanted.keys() | found.keys()):
        if wanted.get(name) != found.get(name):
            raise ValueError(
                f"like does not match the {kind} in {path}: {name} is {found.get(name, 'absent')} "
                f"in the file and {wanted.get(name, 'absent')} in like"
            )

    def restore(place: KeyPath, leaf: PyTree) -> PyTree:
        if not eqx.is_array_like(leaf):
            return leaf
        saved = arrays[_name(place)]
        return jnp.asarray(saved) if eqx.is_array(leaf) else saved.item()

    return jax.tree.map_with_path(restore, like)


def _name(place: KeyPath) -> str:
    return "policy" + "".join(f".{jax.tree_util.keystr((key,), simple=True)}" for key in place)


def _named_leaves(policy: PyTree) -> dict[str, Any]:
    return {
        _name(place): leaf for place, leaf in jax.tree.leaves_with_path(policy) if eqx.is_array_like(leaf)
    }

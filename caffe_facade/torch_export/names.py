"""Gives layers and blobs Python names that are as close to their own as can be."""

import keyword
import unicodedata
from collections.abc import Iterable

# Those of an nn.Module that do not begin with an underscore. Writing must not need PyTorch.
MODULE_ATTRIBUTES = frozenset(
    """T_destination add_module apply bfloat16 buffers call_super_init children compile cpu cuda
    double dump_patches eval extra_repr float forward get_buffer get_extra_state get_parameter
    get_submodule half ipu load_state_dict modules mtia named_buffers named_children named_modules
    named_parameters parameters register_backward_hook register_buffer register_forward_hook
    register_forward_pre_hook register_full_backward_hook register_full_backward_pre_hook
    register_load_state_dict_post_hook register_load_state_dict_pre_hook register_module
    register_parameter register_state_dict_post_hook register_state_dict_pre_hook requires_grad_
    set_extra_state set_submodule share_memory state_dict to to_empty train training type xpu
    zero_grad""".split()  # noqa: SIM905
)


class Namespace:
    """Hands out each identifier once. `stem` begins those that would not begin with a letter."""

    def __init__(self, names: Iterable[str], reserved: Iterable[str], stem: str) -> None:
        self._stem, self._reserved = stem, {*reserved, *keyword.kwlist}
        # A name that needs no change is kept for its owner, even if "a/b" asks before "a_b".
        self._kept = {name for name in names if self._cleaned(name) == name}
        self._taken = set(self._kept)

    def take(self, name: str) -> str:
        if name in self._kept:
            self._kept.remove(name)
            return name
        free = cleaned = self._cleaned(name)
        number = 1
        while free in self._taken:
            number += 1
            free = f"{cleaned.rstrip('_')}_{number}"
        self._taken.add(free)
        return free

    def _cleaned(self, name: str) -> str:
        # Python reads identifiers in this normal form, and the weights' keys must match them.
        letters = unicodedata.normalize("NFKC", name)
        cleaned = "".join(c if f"a{c}".isidentifier() and c.isprintable() else "_" for c in letters)
        # Names that begin with an underscore may be nn.Module's, or be mangled in a class.
        cleaned = cleaned.lstrip("_")
        if not cleaned.isidentifier():
            cleaned = f"{self._stem}_{cleaned}" if cleaned else self._stem
        return f"{cleaned}_" if cleaned in self._reserved else cleaned

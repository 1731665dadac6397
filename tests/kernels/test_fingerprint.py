"""The check that a table still fits its tensors, with torch's fast guards and without them."""

import pytest
import torch

from halfstep.ops.tensors import fingerprint
from halfstep.ops.tensors.digest import compiled_digest


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("native", [True, False])
def test_only_a_tensor_of_the_same_kind_matches(native, monkeypatch):
    tensor = torch.zeros(4, 4)
    assert fingerprint._native_guards([tensor]) is not None
    if not native:
        monkeypatch.setattr(fingerprint, "_native_guards", lambda tensors: None)
    known = fingerprint.Fingerprint([tensor])
    assert known.matches([tensor.clone()]) and not known.matches([tensor, tensor])
    views = [tensor.t(), tensor[:2], tensor.view(16), tensor.view(torch.int32), torch._neg_view(tensor)]
    for other in (*views, tensor.to("meta"), tensor.to_sparse(), tensor.to_sparse_csr(), None, 3):
        assert not known.matches([other])


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("place", ["param", "grad", "state"])
def test_the_compiled_digest_changes_with_any_tensor_but_not_with_a_gradients_address(place):
    tensor = torch.zeros(4, 4)

    def digests(others):
        sides = {name: others if name == place else [tensor] * len(others) for name in ("param", "grad", "state")}
        return compiled_digest()(sides["param"], sides["grad"], [{"m": each} for each in sides["state"]], ["m"])

    (known,) = digests([tensor])
    views = [tensor.t(), tensor[:2], tensor.view(16), tensor.view(torch.int32), tensor.to("meta")]
    assert known not in digests(views * 10) and digests([tensor.detach()] * 50) == [known] * 50
    assert (digests([tensor.clone()]) == [known]) == (place == "grad")
    assert digests([tensor.to_sparse(), tensor.to_sparse_csr(), None, 3]) == [0] * 4
    assert compiled_digest()([tensor] * 2, [tensor] * 2, [None, {}], ["m"]) == [0, 0]

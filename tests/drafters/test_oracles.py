"""The restated drafters against the packages that define them."""

import numpy as np
import pytest

from tests import learned, tiny

CASES = [
    *(pytest.param(name, {}, id=name) for name, kind in learned.LAYOUTS.items() if kind.package),
    pytest.param("dspark-rnn", {"sample_from_anchor": False}, id="rnn-past-the-anchor"),
    pytest.param("dflash-speculators", {"sample_from_anchor": True}, id="dflash-from-the-anchor"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "changes"), CASES)
def test_the_package_loads_the_layout_and_gives_the_restated_logits(
    checkpoint, tmp_path, name, changes
):
    target = checkpoint(num_hidden_layers=6)
    layout = learned.describe(learned.save(tmp_path, name, target, **changes))
    packaged = learned.Packaged(tmp_path, None, target)
    restated = learned.Restated(tmp_path, name, target)
    for length in 2, 9, 40:
        tokens = tiny.prompt(length)
        for count in range(layout.num_drafts):
            drafts = tiny.prompt(count, seed=length)
            expected = packaged.logits(tokens, drafts)
            np.testing.assert_allclose(restated.logits(tokens, drafts), expected, atol=2e-5)
            if layout.enable_confidence_head:
                confidence = pytest.approx(packaged.confidence(tokens, drafts), abs=1e-5)
                assert restated.confidence(tokens, drafts) == confidence

    shifted = learned.Restated(tmp_path, name, target, shift_tap=True)
    assert not np.allclose(shifted.logits(tokens, drafts), expected, atol=1e-2)

"""tools/stand_ins.py, without the compilers. `./run.sh test-tpu` and `test-gpu` use those."""

import pytest
import stand_ins

import common


@pytest.mark.parametrize("target", ["h100-3", "v6e", "v5p-1", "gtx"])
def test_an_unknown_target_is_refused_with_the_known_ones(target):
    with pytest.raises(common.UserError, match="rtx4090"):
        stand_ins.target_devices(target)

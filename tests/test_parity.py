"""Every parity check, on the GPU where there is one and in Triton's interpreter where not."""

from .parity.draws import *  # noqa: F403
from .parity.fused import *  # noqa: F403
from .parity.golden import *  # noqa: F403
from .parity.pool import *  # noqa: F403
from .parity.selfcheck import *  # noqa: F403
from .parity.training import *  # noqa: F403

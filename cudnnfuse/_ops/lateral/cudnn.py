"""cuDNN refuses, and the kernels take over."""

from ..maps.problem import refuse

backward = refuse

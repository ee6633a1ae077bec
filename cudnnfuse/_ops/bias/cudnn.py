"""cuDNN refuses, and the kernels take over."""

from ..maps.problem import refuse

forward = backward = refuse

"""What the ops share that stream channels-last maps: dense, squeeze, excite and average.

Their kernels never wait for each other's blocks. A *walk* goes over the maps once and may leave
each block's sums behind, and a small *merge* adds those up in a fixed order.
"""

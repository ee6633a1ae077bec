"""The typed graph that lies between capture and lowering.

A `torch.fx.Graph` supplies the order of the nodes and their use-def lists. Each node also has an
`Op` that says what it computes, `Effects` that say what it reads and writes, and an alias set.
Its shape, dtype and layout are those of its example, a fake tensor.
"""

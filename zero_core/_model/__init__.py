"""A sharded model. This layer builds the objects of the layers below and wires them together."""

# @package _global_
# One line along one axis; the axis changes layer by layer.
model:
  name: axial
  composition: axial

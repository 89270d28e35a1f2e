"""What the tasks of independent samples share: arrays, Datasets, images, segmentation and trajectories."""

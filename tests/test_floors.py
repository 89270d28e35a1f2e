"""What the floors in pyproject.toml are for. `make test-lowest` runs this with each at its floor."""

import inspect

import wandb


def test_wandb_can_be_told_not_to_prompt():
    """An older one raises a TypeError, which would be taken for a failed login."""
    assert "prompt" in inspect.signature(wandb.login).parameters

"""The LightningModule, its callbacks and loggers, and the Trainer that `tdtrain.train` builds."""

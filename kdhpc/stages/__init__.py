"""The stages. Each module's subclasses of `pipeline.stage.Stage` are found by themselves, and load without torch."""

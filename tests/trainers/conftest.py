import pytest
from transformers import Trainer


@pytest.fixture
def one_step(monkeypatch):
    """Has every trainer stop after one step. Lists those that took it, each with its model."""
    trained, train = [], Trainer.train

    def noted(self, *arguments, **options):
        self.args.max_steps, self.args.save_strategy = 1, "no"
        result = train(self, *arguments, **options)
        assert result.global_step == 1 and 0 < result.training_loss < 100
        trained.append((type(self).__name__, type(self.model).__name__))
        return result

    monkeypatch.setattr(Trainer, "train", noted)
    return trained

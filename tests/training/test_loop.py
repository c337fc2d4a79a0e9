import pytest
import torch

from histomark import InputError
from histomark.recipes.settings import OptimiserSettings
from histomark.training.loop import fit, seeded

X = torch.linspace(-1, 1, 32)[:, None]


def network():
    with seeded(0):
        return torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))


def steps_of(model):
    def steps(rng):
        for rows in rng.permutation(32).reshape(4, 8):
            yield [((model(X[rows]) - 3 * X[rows]) ** 2).mean()]

    return steps


def test_a_resumed_run_equals_an_undisturbed_one(tmp_path):
    settings = OptimiserSettings(epochs=6, learning_rate=0.05, decay_every=2)
    whole, first, second = network(), network(), network()
    history = fit(whole, steps_of(whole), settings, seed=1)
    short = settings.model_copy(update={"epochs": 3})
    fit(first, steps_of(first), short, seed=1, checkpoint=tmp_path / "c")
    resumed = []
    fit(
        second,
        steps_of(second),
        settings,
        seed=1,
        checkpoint=tmp_path / "c",
        on_epoch=resumed.append,
    )
    assert resumed == history[3:]
    assert history[-1].training_loss < history[0].training_loss / 2
    torch.testing.assert_close(second.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_early_stopping_keeps_the_best_epoch():
    model, losses, seen = network(), iter([3, 1, 2, 2, 0]), []

    def validate():
        seen.append(model[0].weight.clone())
        return next(losses)

    history = fit(model, steps_of(model), OptimiserSettings(patience=2), seed=0, validate=validate)
    assert len(history) == 4
    assert torch.equal(model[0].weight, seen[1])


def test_divergence_is_an_error_and_not_a_model():
    model = network()
    with pytest.raises(InputError, match="learning_rate"):
        fit(model, lambda _: [[model(X).sum() * torch.nan]], OptimiserSettings(), seed=0)


def test_a_group_learns_at_its_share_of_the_rate():
    model = network().eval()
    before = [parameter.clone() for parameter in model.parameters()]
    settings = OptimiserSettings(name="sgd", epochs=2, momentum=0, weight_decay=0, decay_every=1)
    fit(
        model,
        lambda _: [[sum(parameter.sum() for parameter in model.parameters()) / 10]],
        settings,
        seed=0,
        groups=[(model[0].parameters(), 0.25)],
    )
    moved = [(old - new).mean().item() for old, new in zip(before, model.parameters(), strict=True)]
    whole = 0.1 * (1e-3 + 0.5e-3)
    assert moved == pytest.approx([whole / 4, whole / 4, whole, whole], rel=0.01)


def test_gradients_can_be_changed_before_the_update():
    model = network()
    fit(
        model,
        steps_of(model),
        OptimiserSettings(epochs=1),
        seed=0,
        before_update=lambda _: model[0].zero_grad(),
    )
    assert torch.equal(model[0].weight, network()[0].weight)
    assert not torch.equal(model[2].weight, network()[2].weight)


def test_a_checkpoint_that_holds_code_is_refused_and_not_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    model = network()
    torch.save({"network": Touch()}, tmp_path / "c")
    with pytest.raises(InputError, match="Delete it"):
        fit(model, steps_of(model), OptimiserSettings(), seed=0, checkpoint=tmp_path / "c")
    assert not (tmp_path / "ran").exists()

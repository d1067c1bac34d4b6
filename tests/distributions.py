"""Testing a sampler by its distribution."""

from collections import Counter

from scipy import stats

from tests.tiny import pad


def fit(samples, expected):
    """The chi-square p-value of `samples` under `expected`, a dict of probabilities. Rare outcomes are pooled."""
    counts, total = Counter(samples), len(samples)
    if any(expected.get(outcome, 0) == 0 for outcome in counts):
        return 0.0
    common = [outcome for outcome, probability in expected.items() if probability * total >= 5]
    observed = [counts[outcome] for outcome in common]
    predicted = [expected[outcome] * total for outcome in common]
    if total - sum(predicted) > 0.5:
        observed.append(total - sum(observed))
        predicted.append(total - sum(predicted))
    assert len(observed) > 1, "one outcome alone tests nothing"
    return stats.chi2.sf(sum((o - p) ** 2 / p for o, p in zip(observed, predicted, strict=True)), len(observed) - 1)


def continuations(model, prompt, steps, **options):
    """The exact probability of each continuation of `steps` tokens under transformers' sampling."""
    if not steps:
        return {(): 1.0}
    options |= {"do_sample": True, "pad_token_id": 0}
    output = model.generate(
        **pad([prompt]), max_new_tokens=1, output_scores=True, return_dict_in_generate=True, **options
    )
    probs = output.scores[0][0].double().softmax(-1)
    return {
        (token, *rest): float(probs[token]) * probability
        for token in probs.nonzero()[:, 0].tolist()
        for rest, probability in continuations(model, [*prompt, token], steps - 1, **options).items()
    }

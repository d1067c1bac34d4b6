"""The user's processors, criteria and streamers."""

import threading

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor, TextIteratorStreamer

from tests.tiny import Recorder, answers, compiled, make_prompts, pad, reference, run, tiny_model, tiny_tokenizer

PROMPTS = make_prompts(7, 1, 12)
GREEDY = reference(tiny_model(), PROMPTS, max_new_tokens=8)


def watch(model, side):
    """Everything that a processor, a criterion and a streamer are shown."""
    processed, judged, streamer = [], [], Recorder()

    def processor(input_ids, scores):
        processed.append(input_ids.clone())
        return scores.roll(1, -1)

    def criterion(input_ids, scores):
        judged.append((input_ids.tolist(), len(scores)))
        return input_ids.shape[1] >= torch.tensor([15, 99, 17])

    options = {"max_new_tokens": 8, "pad_token_id": 0, "eos_token_id": 300, "output_scores": True}
    output = model.generate(
        **pad(PROMPTS, side),
        logits_processor=[processor],
        stopping_criteria=[criterion],
        streamer=streamer,
        return_dict_in_generate=True,
        **options,
    )
    streamed = [put.tolist() for put in streamer.puts]
    return [ids.tolist() for ids in processed], judged, streamed, streamer.ends, output.sequences[:, 12:].tolist()


@pytest.mark.parametrize("side", ["left", "right"])
def test_they_see_what_transformers_shows_them(side):
    assert watch(compiled(), side) == watch(tiny_model(), "left")


def test_each_processor_runs_once_and_before_the_temperature():
    seen = []
    options = {"do_sample": True, "temperature": 0.5, "top_k": 0, "max_new_tokens": 1, "output_scores": True}
    output = run(
        compiled(), PROMPTS, logits_processor=[lambda _, s: seen.append(s.clone()) or s], output_logits=True, **options
    )
    assert len(seen) == 1 and seen[0].equal(output.logits[0]) and output.scores[0].equal(output.logits[0] / 0.5)


def test_a_users_processor_replaces_the_built_in_one_of_its_type():
    own = [RepetitionPenaltyLogitsProcessor(0.5)]
    ours = answers(compiled(), PROMPTS[:1], repetition_penalty=3.0, logits_processor=own, max_new_tokens=12)
    assert ours == reference(tiny_model(), PROMPTS[:1], repetition_penalty=0.5, max_new_tokens=12)


def test_prefix_allowed_tokens_fn_gets_the_prompts_index_and_its_padded_row():
    def allowed(batch_id, ids):
        return [100 * batch_id + len(ids)]

    ours = answers(
        compiled(),
        PROMPTS,
        "right",
        prefix_allowed_tokens_fn=allowed,
        max_new_tokens=2,
        do_sample=True,
        num_return_sequences=2,
    )
    assert ours == [[12, 13]] * 2 + [[112, 113]] * 2 + [[212, 213]] * 2


def test_rows_that_wait_for_a_slot_are_still_streamed_and_judged_in_columns():
    options = {"do_sample": True, "seed": 0, "num_return_sequences": 3, "max_new_tokens": 8}
    whole, streamer = answers(compiled(), PROMPTS, **options), Recorder()
    criterion = [lambda ids, _: ids.shape[1] - 12 > torch.arange(9)]
    output = run(compiled(), PROMPTS, streamer=streamer, stopping_criteria=criterion, output_logprobs=True, **options)
    assert output.answers == [row[: index + 1] for index, row in enumerate(whole)]
    assert output.finish_reasons == ["stop"] * 8 + ["length"]
    assert streamer.tokens.equal(output.sequences[:, 12:]) and not output.logprobs[0, 1:].any()
    with pytest.raises(ValueError, match="`logits_processor` has to see all 9 rows"):
        run(compiled(), PROMPTS, logits_processor=[lambda _, scores: scores], **options)


def test_an_iterating_consumer_gets_the_text_and_is_released():
    streamer = TextIteratorStreamer(tiny_tokenizer(), skip_prompt=True, timeout=60)
    options = {"streamer": streamer, "max_new_tokens": 8}
    thread = threading.Thread(target=compiled().generate, kwargs=pad(PROMPTS[:1]) | options)
    thread.start()
    assert "".join(streamer) == tiny_tokenizer().decode(GREEDY[0])
    thread.join()


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_after_an_error_the_stream_ends_and_the_next_call_is_right(error):
    def fail(input_ids, scores):
        if input_ids.shape[1] > 14:
            raise error
        return False

    model, streamer = compiled(backend="cpu"), Recorder()
    with pytest.raises(error):
        run(model, PROMPTS[::-1], stopping_criteria=[fail], streamer=streamer)
    with pytest.raises(ValueError):
        run(model, PROMPTS, top_p=2, streamer=streamer)
    assert streamer.ends == 2 and answers(model, PROMPTS, max_new_tokens=8) == GREEDY


def test_a_callback_cannot_call_its_own_model():
    with pytest.raises(RuntimeError, match="inside its own generate"):
        run(compiled(), PROMPTS, stopping_criteria=[lambda ids, _: compiled().generate(ids)])


def test_threads_take_turns():
    model, results = compiled(backend="cpu"), {}

    def work(index):
        results[index] = [answers(model, [PROMPTS[index]], max_new_tokens=8)[0] for _ in range(5)]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {index: [GREEDY[index]] * 5 for index in range(3)}
